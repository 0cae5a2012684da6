import shutil

import pytest
from deploy.hosts import Process, free_addresses

from deploy import guide


@pytest.fixture(scope="session")
def prepared(tmp_path_factory):
    """The four folders after the guide's first four steps, which use no network."""
    top = tmp_path_factory.mktemp("prepared")
    guide.hand_out_sample(top)
    guide.make_keys(top)
    guide.run(guide.step("2."), top)
    guide.assemble(top)
    guide.run(guide.step("4."), top)
    return top


@pytest.fixture
def top(prepared, tmp_path):
    for host in guide.HOSTS:
        shutil.copytree(prepared / host, tmp_path / host)
    return tmp_path


@pytest.fixture
def launch():
    started = []

    def launch(*arguments):
        started.append(Process(*arguments))
        return started[-1]

    yield launch
    for process in started:
        process.kill()


@pytest.fixture
def addresses(top):
    """Moves the services to loopback."""
    addresses = dict(zip(guide.SERVICES, free_addresses(len(guide.SERVICES)), strict=True))
    guide.move(top, addresses)
    return addresses
