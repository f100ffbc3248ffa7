import pytest

from tests.support.pipelines import write_texts


@pytest.fixture
def texts(tmp_path):
    return write_texts(tmp_path)
