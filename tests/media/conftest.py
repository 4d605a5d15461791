import pytest

from tests.media.families import family


@pytest.fixture
def of(make):
    """A DataModule for one of the families."""

    def of(name, rows=None, **keys):
        processor = family(name).processor if isinstance(name, str) else name
        return make(rows, processor.tokenizer, processor, **keys)

    return of
