"""Why a loop is slow or wrong on other hardware: the profile, its findings and the rehearsal."""

from kit.pytorch.profiling.profile import Profile

__all__ = ["Profile"]
