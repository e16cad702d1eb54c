"""One training of one network, as a value that can be sent to wherever it runs."""

import pkgutil
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

from torch import Tensor

from archferry.data.image_set import ImageData
from archferry.networks.normalisation import plain_name
from archferry.spaces.architecture import Architecture
from archferry.trainers.blueprint import Blueprint
from archferry.trainers.execution import Execution
from archferry.trainers.labelled_data import input_geometry
from archferry.trainers.loop import explaining_out_of_memory
from archferry.trainers.recipes import Recipe
from archferry.trainers.supervised import SupervisedTrainer
from archferry.trainers.team import ALONE, Team

# By name, since only detection needs torchvision, which takes seconds to load.
_TRAINERS = {
    "classification": "archferry.trainers.classification:ClassificationTrainer",
    "detection": "archferry.trainers.detection:DetectionTrainer",
    "segmentation": "archferry.trainers.segmentation:SegmentationTrainer",
}


@dataclass(frozen=True)
class Plan:
    architecture: Architecture
    data: ImageData
    recipe: Recipe
    carried: Mapping[str, Tensor] = field(default_factory=dict)
    """Weights to start from, by their `plain_name`. The others start at random."""
    score_each: bool = True
    """Whether every epoch is validated, or only the last."""

    @property
    def blueprint(self) -> Blueprint:
        geometry = input_geometry(self.data, self.recipe)
        return Blueprint.of(self.architecture, self.recipe, geometry, self.data.classes)

    @property
    def trainer_class(self) -> type[SupervisedTrainer]:
        return pkgutil.resolve_name(_TRAINERS[self.recipe.kind])

    @property
    def useful_workers(self) -> int:
        """Each needs enough images for a pass out of every batch."""
        batch_size = min(self.recipe.batch_size, len(self.data.train))
        return max(1, min(self.recipe.workers, batch_size // self.recipe.least_pass))

    def execution(self, device: str | None = None) -> Execution:
        chosen = Execution.choose(device or self.recipe.device, self.recipe.tuned)
        # Here bfloat16 saves a tenth at most, and its rounding would vary with the workers' shares.
        is_exact = chosen.device.type == "cpu" and self.recipe.norm == "group"
        return replace(chosen, bfloat16=False) if is_exact else chosen

    def trainer(self, execution: Execution | None = None, team: Team = ALONE) -> SupervisedTrainer:
        execution = execution or self.execution()
        trainer = self.trainer_class(self.architecture, self.data, self.recipe, execution, team)
        for name, tensor in trainer.network.state_dict().items():
            if plain_name(name) in self.carried:
                tensor.copy_(self.carried[plain_name(name)])
        return trainer

    def explaining_out_of_memory(self, prefix: str = "") -> AbstractContextManager[None]:
        names = ["micro_batch_size", "image_size", "channels"]
        names += ["resident_gb"] * (self.recipe.kind == "classification")
        return explaining_out_of_memory(*(prefix + name for name in names))
