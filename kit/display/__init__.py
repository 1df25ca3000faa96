"""A live dashboard, pictures and controls. They take plain numbers and arrays, and need no framework."""

from kit.display.curves import plot_curves
from kit.display.dashboard import Dashboard
from kit.display.images import show_images
from kit.display.mistakes import browse_mistakes
from kit.display.settings import Settings, settings_form
from kit.display.sliders import blend_slider, noise_slider

__all__ = [
    "Dashboard",
    "Settings",
    "blend_slider",
    "browse_mistakes",
    "noise_slider",
    "plot_curves",
    "settings_form",
    "show_images",
]
