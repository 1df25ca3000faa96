"""What `kit.explain` knows. The first hint whose pattern is found wins, so specific ones come first.

A pattern is searched, ignoring case, in a message without colour codes, quoted source or line breaks,
and with every quotation mark turned into an apostrophe. Gaps are bounded to keep the search linear.
"""

from kit.runtime.hints import installs, keras_errors, old_names, symptoms, torch_errors, tpu_errors

ERRORS = old_names.ERRORS + tpu_errors.ERRORS + keras_errors.ERRORS + torch_errors.ERRORS + installs.ERRORS
SYMPTOMS = symptoms.SYMPTOMS + old_names.MENTIONS
