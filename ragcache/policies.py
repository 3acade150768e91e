"""From a policy's name to the recipe that runs."""

from dataclasses import replace

from ragcache.fusion.plan import Recipe
from ragcache.options import Options

MIN_FUSED_TOKENS = 512
"""With fewer recognised tokens, `auto` prefills exactly: there is little time to win."""

UNCALIBRATED = Recipe("sentences", 0.5)


def recipe_for(options: Options, calibrated: Recipe | None) -> Recipe:
    """For any policy but `exact`. `calibrated` is the recipe in the model's profile."""
    auto = calibrated or UNCALIBRATED
    named = {"auto": auto, "qcfuse": Recipe("qcfuse", layers=auto.layers, anchors=True)}
    recipe = named.get(options.policy, Recipe(options.policy))
    return recipe if options.ratio is None else replace(recipe, ratio=options.ratio)
