"""The many ways that TensorFlow has had to reach a TPU."""

from __future__ import annotations

import re

RESOLVER = re.compile(r"tensorflow\..*\.TPUClusterResolver(\.connect)?$")
STRATEGY = re.compile(r"tensorflow\..*\.((TPU|TPUDistribution|Mirrored|OneDevice)Strategy|get_strategy)$")
CONNECT = re.compile(
    r"tensorflow\..*\.(experimental_connect_to_(cluster|host)|(initialize|shutdown)_tpu_system)$"
)
