"""Know the runtime and mend it. Standard library only, so it works when torch cannot be imported."""
