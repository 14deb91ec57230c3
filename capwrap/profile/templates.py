"""`{KEY}` in a profile's resources. A value is data: what surrounds it may be a pattern, and it never is."""

from capwrap.authority.hints import Callable, Mapping, Sequence

MOST_RESULTS = 100_000

Parameters = Mapping[str, Sequence[str]]


def split(template: str) -> list[str]:
    """Literal text at the even places, and keys at the odd ones."""
    parts, at = [""], 0
    while at < len(template) and ("{" in template or "}" in template):
        char = template[at]
        if char in "{}" and template.startswith(char * 2, at):
            parts[-1], at = parts[-1] + char, at + 2
        elif char == "{":
            key, closed, _ = template[at + 1 :].partition("}")
            if not (closed and is_key(key)):
                raise ValueError(
                    f'"{template}": a brace must hold a parameter\'s name; write {{{{ for a brace'
                )
            parts, at = [*parts, key, ""], at + len(key) + 2
        else:
            parts[-1], at = parts[-1] + char, at + 1
    return parts if at else [template]


def is_key(text: str) -> bool:
    return text.replace("-", "_").isidentifier()


def keys(template: str) -> list[str]:
    return split(template)[1::2]


def fill(template: str, parameters: Parameters, quote: Callable[[str], str] = str) -> list[str]:
    """One text for each combination of values, with `quote` applied to the values alone."""
    if len(parts := split(template)) == 1:
        return parts
    from itertools import product

    names, count = list(dict.fromkeys(parts[1::2])), 1
    for name in names:
        if name not in parameters:
            raise ValueError(f"the parameter {{{name}}} is not filled. To fill it: --set {name}=VALUE")
        if "" in parameters[name]:
            raise ValueError(f"the parameter {{{name}}} is empty")
        count *= len(parameters[name])
    if count > MOST_RESULTS:
        raise ValueError(f'"{template}" would stand for more than {MOST_RESULTS} resources')
    return [
        "".join(quote(values[names.index(part)]) if at % 2 else part for at, part in enumerate(parts))
        for values in product(*(parameters[name] for name in names))
    ]
