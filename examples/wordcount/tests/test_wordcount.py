import sys
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "src"))

from wordcount import count


class Count(unittest.TestCase):
    def test_case_and_punctuation_are_ignored(self):
        self.assertEqual(count("To be, or not to be"), {"to": 2, "be": 2, "or": 1, "not": 1})

    def test_an_empty_text_has_no_words(self):
        self.assertEqual(count(""), {})
