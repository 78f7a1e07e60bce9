import pytest

from support.trees import Transfers, open_copies


@pytest.fixture
def transfers(tmp_path):
    return Transfers(tmp_path)


@pytest.fixture
def open_copy(transfers, no_process_is_left):
    with open_copies(transfers) as open_copy:
        yield open_copy


@pytest.fixture
def copy(open_copy):
    return open_copy("first")
