"""Programs for maintainers. They are not part of the wheel or of a bundle."""
