"""Rules and checks for every family."""

from kit.port.common import (
    arguments,
    augmentations,
    check_imports,
    check_libraries,
    check_speed,
    check_undefined,
    check_views,
    hugging_face,
    imports,
    shell,
)

RULES = (
    shell.rewrite_installs,
    shell.rewrite_environment,
    arguments.rewrite_sampler_shuffle,
    imports.rewrite_unused_imports,
    imports.rewrite_moved_names,
    arguments.rewrite_old_arguments,
    hugging_face.rewrite_transformers_calls,
    augmentations.rewrite_augmentations,
    augmentations.rewrite_grey_images,
)
# The checks of libraries and imports skip lines that an earlier check has already reported.
CHECKS = (
    shell.check,
    check_speed.check,
    check_views.check,
    hugging_face.check,
    check_libraries.check,
    augmentations.check_named_transforms,
    augmentations.check_grey_images,
    check_imports.check,
    check_undefined.check,
)
