import pytest


@pytest.fixture(scope="package")
def three():
    """Three ranks, since a division by three is not exact."""
    from tests.torch_backend.job import Job

    with Job(3) as job:
        yield job.join()
