"""AdaptNAS (Li, Yang, Wang and Xu, NeurIPS 2020). docs/paper-adaptnas.md maps its equations."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from archferry.data import augment
from archferry.data.batches import Batch, Batches
from archferry.data.image_set import ImageSet
from archferry.networks.classifier import Standardise
from archferry.networks.operations import SearchNorm
from archferry.networks.relaxation import WEIGHT_COLUMNS, ArchitectureParameters, SupernetPlan
from archferry.networks.supernet import Supernet
from archferry.trainers.descent import Descent
from archferry.trainers.distance import a_distance
from archferry.trainers.domains import Domain, Labels
from archferry.trainers.execution import Execution
from archferry.trainers.loop import BUILD_STREAM, Averages, Row
from archferry.trainers.recipes import SearchRecipe
from archferry.trainers.sparing_descent import SparingDescent

Pair = tuple[Batch, Batch]
"""A source batch and a target batch."""

Metrics = dict[tuple[str, str], Tensor]
"""One value per image, keyed by subject (source, target or discriminator) and metric."""

Scalar = float | Tensor
"""A replayed step gets its numbers as tensors."""

_ADAM_BETAS = (0.5, 0.999)
_EVALUATION_BATCHES_AT_ONCE = 4
_DOMAINS = ("source", "target")


def reverse_gradient(features: Tensor, strength: Scalar) -> Tensor:
    """The identity, whose gradient is multiplied by ``-strength``."""
    frozen = features.detach()
    return frozen - strength * (features - frozen)


class AdaptNasNetwork(nn.Module):
    """The paper's R (``supernet``), h (``classifier``) and h_d (``discriminator``)."""

    def __init__(self, source: Domain, target: Domain, classes: int, recipe: SearchRecipe) -> None:
        super().__init__()
        statistics = [
            domain.weights.colour_statistics(domain.geometry) for domain in (source, target)
        ]
        if recipe.standardise == "together":
            means, stds = np.stack(statistics, axis=1)
            pooled_std = np.sqrt((stds**2).mean(0) + means.var(0))
            statistics = [(means.mean(0).tolist(), pooled_std.tolist())] * 2
        self.standardisers = nn.ModuleList(Standardise(*pair) for pair in statistics)
        sides = source.geometry.height, target.geometry.height
        self.supernet = Supernet(recipe.cells, recipe.channels, source.geometry.channels, *sides)
        if recipe.aligned_start:
            self.supernet.align_operations()
        self.classifier = nn.Linear(self.supernet.features, classes)
        # The norm shows h_d the faint directions that the features could otherwise hide in.
        self.discriminator = nn.Sequential(
            SearchNorm(self.supernet.features),
            nn.Linear(self.supernet.features, recipe.discriminator_width),
            nn.ReLU(),
            nn.Linear(recipe.discriminator_width, 1),
        )


class AdaptNasTrainer:
    """Alternates a weight step and an architecture step, each on its own half of both domains."""

    columns: Mapping[str, type] = {
        **{
            f"{subject}_{split}_{metric}": float
            for split in ("train", "arch", "valid")
            for subject in (*_DOMAINS, "discriminator")
            for metric in ("loss", "acc")
        },
        **dict.fromkeys(["gamma", "temperature", "learning_rate"], float),
        **dict.fromkeys(WEIGHT_COLUMNS, float),
        "genotype": str,
        **dict.fromkeys(["parameter_free_share", "unguarded_parameter_free_share"], float),
        "a_distance": float,
    }

    def __init__(
        self,
        source: Domain,
        target: Domain,
        labels: Labels,
        recipe: SearchRecipe,
        execution: Execution,
    ) -> None:
        self.settings = recipe
        self.execution = execution
        self._labels = labels
        classes = len(source.weights.classes) if labels == "shared" else augment.ROTATIONS
        with execution.seeded(recipe.seed, BUILD_STREAM):
            self.network = execution.place(AdaptNasNetwork(source, target, classes, recipe))
            self.architecture = ArchitectureParameters().to(execution.device)
            monitored = self._shuffled_samples(source.monitored, target.monitored)

        def batches(source_images: ImageSet, target_images: ImageSet) -> list[Batches]:
            return [
                Batches(images, domain.geometry, execution.device, recipe.resident_gb)
                for images, domain in ((source_images, source), (target_images, target))
            ]

        self._for_weights = batches(source.weights, target.weights)
        self._for_architecture = batches(source.architecture, target.architecture)
        self._for_evaluation = batches(*monitored)
        task_weights = [*self.network.supernet.parameters(), *self.network.classifier.parameters()]
        self._fused, self._replay = execution.fusion(), execution.replay(execution.fused)
        self._descent = (SparingDescent if execution.fused else Descent)(task_weights, recipe)
        self._weights = list(self.network.parameters())
        adam = partial(torch.optim.Adam, betas=_ADAM_BETAS, fused=recipe.tuned)
        self._discriminator_optimiser = adam(
            self.network.discriminator.parameters(), recipe.discriminator_learning_rate
        )
        self._architecture_optimiser = adam(
            self.architecture.parameters(),
            recipe.architecture_learning_rate,
            weight_decay=recipe.architecture_weight_decay,
        )

    def objective(
        self, pair: Pair, plan: SupernetPlan, source_weight: float, reversal_strength: Scalar
    ) -> tuple[Tensor, Metrics]:
        """Eqs. 16 and 17 as one loss, with alpha as ``source_weight`` and gamma as the strength.

        Through R it has the gradient of alpha (L_S - gamma L_d) + (1 - alpha) L_T. The
        discriminator descends L_d itself. Alpha 1 gives Eqs. 12 to 15.
        """
        features = self._features(pair, plan)
        labels = [batch.labels for batch in pair]
        metrics = self._judge(features, labels, source_weight * reversal_strength)
        loss = metrics["discriminator", "loss"].mean()
        for domain, weight in zip(_DOMAINS, (source_weight, 1 - source_weight), strict=True):
            if weight > 0:
                loss = loss + weight * metrics[domain, "loss"].mean()
        return loss, metrics

    def weight_step(self, pair: Pair, epochs_done: float) -> Metrics:
        """Eq. 14."""
        schedules = self._schedules(math.floor(epochs_done))
        learning_rate = self.settings.learning_rate_at(epochs_done)
        return self._replay(self._weight_step, pair, *schedules, learning_rate)

    def _weight_step(
        self, pair: Pair, temperature: Scalar | None, reversal: Scalar, learning_rate: Scalar
    ) -> Metrics:
        with torch.no_grad():
            plan = self._draw_plan(temperature)
        source_weight = self.settings.alpha if self.settings.target_loss == "both" else 1.0
        loss, metrics = self.objective(pair, plan, source_weight, reversal)
        self._descent.step(loss, learning_rate)
        _step_adam(self._discriminator_optimiser)
        self._discriminator_optimiser.zero_grad()
        return metrics

    def architecture_step(self, pair: Pair, epoch: int) -> Metrics:
        """Eq. 15. Frozen weights spare the backward pass their gradients, half of its work."""
        return self._replay(self._architecture_step, pair, *self._schedules(epoch))

    def _architecture_step(
        self, pair: Pair, temperature: Scalar | None, reversal: Scalar
    ) -> Metrics:
        self._freeze_weights(True)
        plan = self._draw_plan(temperature)
        loss, metrics = self.objective(pair, plan, self.settings.alpha, reversal)
        self._architecture_optimiser.zero_grad()
        if loss.requires_grad:  # False if every edge drew `none`.
            loss.backward()
        _step_adam(self._architecture_optimiser)
        self._freeze_weights(False)
        return metrics

    def train_epoch(self, epochs_done: int) -> Row:
        recipe = self.settings
        source_images = len(self._for_weights[0])
        batch_size = min(recipe.batch_size, source_images)
        steps = recipe.steps_per_epoch or source_images // batch_size
        architecture_pairs = self._pairs(self._for_architecture, batch_size, steps)
        averages = Averages()
        for step, pair in enumerate(self._pairs(self._for_weights, batch_size, steps)):
            averages.add(
                _named(self.weight_step(pair, epochs_done + (step + 0.5) / steps), "train")
            )
            if epochs_done in recipe.searching_epochs:
                metrics = self.architecture_step(next(architecture_pairs), epochs_done)
                averages.add(_named(metrics, "arch"))
        genotype = self.architecture.genotype(recipe.max_parameter_free)
        return averages.result() | {
            "gamma": recipe.reversal_strength(epochs_done),
            "temperature": recipe.temperature(epochs_done),
            "learning_rate": recipe.learning_rate_at(epochs_done + 0.5),
            **self.architecture.mean_weights(),
            "genotype": str(genotype),
            "parameter_free_share": genotype.parameter_free_share,
            "unguarded_parameter_free_share": self.architecture.genotype().parameter_free_share,
        }

    def evaluate(self) -> Row:
        averages = Averages()
        averages.add(_named(self._judge(*self._validation_features(), 0.0), "valid"))
        return averages.result()

    def finish(self) -> Row:
        features, _ = self._validation_features()
        source, target = (part.cpu().numpy() for part in features)
        return {"a_distance": a_distance(source, target)}

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._stateful().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, part in self._stateful().items():
            part.load_state_dict(state[name])
        # Adam has replaced its tensors, and a recording would go on using the old ones.
        self._replay = self.execution.replay(self.execution.fused)

    def _stateful(self) -> dict[str, Any]:
        return {
            "network": self.network,
            "architecture": self.architecture,
            "descent": self._descent,
            "discriminator_optimiser": self._discriminator_optimiser,
            "architecture_optimiser": self._architecture_optimiser,
        }

    def _freeze_weights(self, frozen: bool) -> None:
        for parameter in self._weights:
            parameter.requires_grad = not frozen

    def _schedules(self, epoch: int) -> tuple[float | None, float]:
        """The temperature, if paths are drawn in this epoch, and the strength of the reversal."""
        recipe = self.settings
        draws = recipe.relaxation == "single-path" and epoch < recipe.searching_epochs.stop
        return recipe.temperature(epoch) if draws else None, recipe.reversal_strength(epoch)

    def _draw_plan(self, temperature: Scalar | None) -> SupernetPlan:
        return self._steady_plan() if temperature is None else self.architecture.sample(temperature)

    def _steady_plan(self) -> SupernetPlan:
        is_mixture = self.settings.relaxation == "mixture"
        return self.architecture.mixture() if is_mixture else self.architecture.most_likely()

    def _features(self, pair: Pair, plan: SupernetPlan) -> list[Tensor]:
        """R's output for each domain. One plan serves both, or h_d could read the plan instead."""
        source, target = (
            self.execution.lay_out(standardise(batch.images))
            for standardise, batch in zip(self.network.standardisers, pair, strict=True)
        )
        with self.execution.autocast():
            features = self.network.supernet(source, target, plan, self._fused)
        return list(features.to(source.dtype).split([len(source), len(target)]))

    def _judge(
        self, features: list[Tensor], labels: list[Tensor | None], reversal_strength: Scalar
    ) -> Metrics:
        metrics = {}
        for domain, part, answers in zip(_DOMAINS, features, labels, strict=True):
            if answers is not None:
                logits = self.network.classifier(part)
                metrics[domain, "loss"] = cross_entropy(logits, answers, reduction="none")
                metrics[domain, "acc"] = logits.argmax(1) == answers
        count = min(len(part) for part in features)
        balanced = reverse_gradient(
            torch.cat([part[:count] for part in features]), reversal_strength
        )
        logits = self.network.discriminator(balanced)[:, 0]
        is_target = torch.arange(len(logits), device=logits.device) >= count
        metrics["discriminator", "loss"] = binary_cross_entropy_with_logits(
            logits, is_target.to(logits.dtype), reduction="none"
        )
        metrics["discriminator", "acc"] = (logits > 0) == is_target
        return metrics

    def _pairs(self, domains: list[Batches], batch_size: int, steps: int) -> Iterator[Pair]:
        """Equally many images of each domain, whatever beta is: the smaller set repeats."""
        recipe = self.settings
        streams = (domain.shuffled(batch_size, steps) for domain in domains)
        for source, target in zip(*streams, strict=True):
            if recipe.colour_jitter:
                jittered = augment.jitter_colours(target.images, recipe.colour_jitter)
                target = target._replace(images=jittered)
            source, target = (
                Batch(augment.shift_and_flip(images, recipe.shift, recipe.flip), labels)
                for images, labels in (source, target)
            )
            yield _labelled(source, self._labels), _labelled(target, self._labels)

    def _shuffled_samples(self, *sets: ImageSet) -> list[ImageSet]:
        """Shuffled, as a batch's statistics would be skewed by images in class order.

        Sets of one size share an order. If one is derived from the other, twins then meet in one
        fold of the distance probe; across folds they would push its accuracy below chance.
        """
        orders = {size: torch.randperm(size).numpy() for size in dict.fromkeys(map(len, sets))}
        count = self.settings.evaluation_images
        return [images.take(orders[len(images)][:count]) for images in sets]

    def _validation_features(self) -> tuple[list[Tensor], list[Tensor | None]]:
        """Each domain's features and labels, one row per image, on the most likely architecture.

        Batches hold both domains equally, as in training, since the norms use their statistics.
        """
        plan = self._steady_plan()
        task: Labels = "shared" if self._labels == "shared" else "rot1"
        sizes = [len(domain) for domain in self._for_evaluation]
        batch_size = min(max(sizes), _EVALUATION_BATCHES_AT_ONCE * self.settings.batch_size)
        order = torch.arange(math.ceil(max(sizes) / batch_size) * batch_size)
        streams = (domain.at(order % len(domain), batch_size) for domain in self._for_evaluation)
        features, labels = [], []
        for source, target in zip(*streams, strict=True):
            pair = _labelled(source, task), _labelled(target, task)
            features.append(self._features(pair, plan))
            labels.append([batch.labels for batch in pair])

        def joined(batches: list[list[Any]]) -> list[Any]:
            return [
                None if parts[0] is None else torch.cat(parts)[:size]
                for parts, size in zip(zip(*batches, strict=True), sizes, strict=True)
            ]

        return joined(features), joined(labels)


def _step_adam(optimiser: torch.optim.Adam) -> None:
    """Fused Adam can always be recorded, but fails or warns unless this flag says when it is."""
    (group,) = optimiser.param_groups
    group["capturable"] = group["params"][0].is_cuda and torch.cuda.is_current_stream_capturing()
    optimiser.step()


def _labelled(batch: Batch, labels: Labels) -> Batch:
    if labels == "shared":
        return batch
    return (augment.rotate_one_way if labels == "rot1" else augment.rotate_all_ways)(batch.images)


def _named(metrics: Metrics, split: str) -> dict[str, Tensor]:
    return {f"{subject}_{split}_{metric}": value for (subject, metric), value in metrics.items()}
