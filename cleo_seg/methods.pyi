from methods import *  # noqa: F403  (tells mypy where a checkout keeps this module)
