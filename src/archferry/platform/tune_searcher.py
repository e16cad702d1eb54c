"""CATCH, or any other searcher, as a `search_alg` for Ray Tune."""

from pathlib import Path
from typing import Any

from ray.tune.search import Searcher
from ray.tune.search.sample import Categorical
from ray.tune.search.variant_generator import parse_spec_vars
from ray.tune.utils.util import unflatten_list_dict

from archferry.core.errors import InputError
from archferry.core.searcher import SpaceExhausted
from archferry.core.space import Design
from archferry.core.state import load_state, save_state
from archferry.core.task import Outcome
from archferry.jobs.searcher_spec import SearcherSpec
from archferry.jobs.study import AgentSpec, Study, resolve_agent
from archferry.tasks.loading import SpaceSpec


class TuneSearcher(Searcher):
    """Searches the `tune.choice` entries of `param_space`, or else `space`, such as "nb201".

    A nested entry is the decision `outer/inner`. To restore, build it with the same arguments.
    """

    _metric: str | None
    _mode: str | None

    def __init__(
        self,
        searcher: str = "catch",
        *,
        agent: AgentSpec = None,
        seed: int = 0,
        space: SpaceSpec | None = None,
        metric: str | None = None,
        mode: str | None = None,
    ) -> None:
        super().__init__(metric=metric, mode=mode)
        # Tune takes anything with a `searcher` attribute for a wrapper of another searcher.
        self._spec = SearcherSpec.parse(searcher)
        self._agent, self._seed, self._space = resolve_agent(agent), seed, space
        self._choices: dict[str, list[Any]] = {}
        self._study: Study | None = None
        self._pending: dict[str, Design] = {}

    @property
    def study(self) -> Study:
        """The trials so far. It is built on first use, after Tune has told the space."""
        if self._study is None:
            space = self._space or self._choices
            if not (space and self._metric and self._mode):
                raise InputError(
                    "TuneSearcher needs `tune.choice` entries in `param_space`, and a `metric` and "
                    "a `mode` in `TuneConfig`."
                )
            options = {"agent": self._agent, "seed": self._seed, "minimize": self._mode == "min"}
            self._study = Study(space, self._spec, name=self._metric, **options)  # type: ignore[arg-type]
        return self._study

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: dict[str, Any], **_: Any
    ) -> bool:
        self._metric, self._mode = metric or self._metric, mode or self._mode
        _, domains, grids = parse_spec_vars(config)
        if self._space is not None:
            return not (domains or grids)
        for path, domain in domains + grids:
            name = "/".join(map(str, path))
            if not isinstance(domain, Categorical) or domain.is_grid():
                raise InputError(f"{name} is not a `tune.choice`. List its options in one.")
            self._choices[name] = domain.categories
        return True

    def suggest(self, trial_id: str) -> dict[str, Any] | str:
        try:
            trial = self.study.ask()
        except SpaceExhausted:
            return Searcher.FINISHED
        self._pending[trial_id] = trial.design
        return dict(trial.choices) if self._space else unflatten_list_dict(trial.choices)

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        # A failed trial that a restored experiment runs again is on record already.
        if trial_id in self._pending:
            failure = Outcome(None, error="The trial failed.")
            reward = failure if error else (result or {}).get(str(self._metric))
            self.study.tell(self.study.pending[self._pending.pop(trial_id)], reward)

    def save(self, checkpoint_path: str) -> None:
        told = {"choices": self._choices, "metric": self._metric, "mode": self._mode}
        state = {"pending": self._pending, "study": self.study.get_state()}
        save_state(Path(checkpoint_path), told | state)

    def restore(self, checkpoint_path: str) -> None:
        state = load_state(Path(checkpoint_path))
        self._choices, self._metric, self._mode = state["choices"], state["metric"], state["mode"]
        self._pending, self._study = state["pending"], None
        self.study.set_state(state["study"])

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its searcher, and RLlib's learner does not pickle."""
        return vars(self) | {"_study": self._study and self._study.get_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _study=None)
        if state["_study"]:
            self.study.set_state(state["_study"])
