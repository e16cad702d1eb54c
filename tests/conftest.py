import logging
import os
import shutil
import signal
from types import SimpleNamespace

import pytest
from hypothesis import settings

# Two test processes share two cores, and results must not depend on the machine's size.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Without a GPU, Triton's interpreter runs the kernels. It must be chosen before Triton loads.
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["ARCHFERRY_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def cli(capsys):
    """Run the command line in this process; the result has `code`, `out` and `err`."""
    from archferry.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stop.value.code or 0, out=out, err=err)

    on_terminate = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, on_terminate)
    logger = logging.getLogger("archferry")
    logger.handlers, logger.propagate = [], True
