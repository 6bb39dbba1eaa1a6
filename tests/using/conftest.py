import pytest
from pictures import CLASSES, train, write_pictures


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """A folder with JPEGs of mixed sizes in `photos`, their batches in `data`, and two runs in `tmp`."""
    folder = tmp_path_factory.mktemp("project")
    write_pictures(folder / "photos", CLASSES)
    return train(folder)
