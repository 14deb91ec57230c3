"""What the tests of the guarantees share."""

from tests.support.confinement.fixtures import eventually, profile, records, records_in, snapshot
from tests.support.confinement.puppet import OK, Puppet

__all__ = ["OK", "Puppet", "eventually", "profile", "records", "records_in", "snapshot"]
