import planted_and
import pytest


@pytest.fixture(scope="module")
def planted_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("planted")


@pytest.fixture(scope="module")
def planted(planted_folder):
    return planted_and.build(planted_folder, planted_and.products)
