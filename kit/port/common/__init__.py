"""Rules and checks for every family."""

from kit.port.common import check_cells, check_speed, environment, installs, sampler_shuffle, unused_imports

RULES = (installs, environment, sampler_shuffle, unused_imports)
CHECKS = (check_cells, check_speed)
