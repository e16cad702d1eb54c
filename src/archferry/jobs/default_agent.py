"""The agent that an image search in the NAS-Bench-201 space starts from."""

import logging

from archferry import __version__
from archferry.core.agent import Agent
from archferry.core.files import cache_folder
from archferry.tasks.builtin import BUILTIN_TABLES, builtin_table

logger = logging.getLogger(__name__)

_BUDGET = 250


def default_agent() -> Agent:
    """Made on first use. Tables never get it: it has seen the built-in ones."""
    # meta_train imports the search job, which imports this module.
    from archferry.jobs.meta_train import train_agent
    from archferry.jobs.searcher_spec import SearcherSpec

    logger.info(
        "Starting from an agent meta-trained on the three built-in NAS-Bench-201 tables. "
        "To search without it, use --searcher catch-cold."
    )
    file = cache_folder() / f"nb201-agent-{__version__}.safetensors"
    if not file.exists():
        tables = [builtin_table(name) for name in BUILTIN_TABLES if name.startswith("nb201/")]
        train_agent(SearcherSpec.parse("catch"), tables, _BUDGET, seed=0).write(file)
    return Agent.load(file)
