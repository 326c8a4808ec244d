"""Contrastive training of text embeddings, from nearby spans or from a user's pairs."""

from pathlib import Path

from pipeline.methods.contrastive.settings import ContrastiveObjective
from pipeline.methods.registry import Family, Method

FAMILY = Family(
    methods=[
        Method(
            settings=ContrastiveObjective,
            sampler="pipeline.methods.contrastive.sampler:ContrastiveSampler",
            model="training.methods.contrastive.model:ContrastiveModel",
            audit="pipeline.methods.contrastive.audit:ContrastiveAudit",
            view="pipeline.methods.contrastive.view:ContrastiveView",
        ),
    ],
    recipes=Path(__file__).with_name("recipes"),
)
