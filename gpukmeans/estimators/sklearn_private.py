"""The private names of scikit-learn that the estimators use. Nothing else imports them."""

from sklearn.utils._param_validation import Interval, StrOptions, validate_parameter_constraints

__all__ = ["Interval", "StrOptions", "validate_parameter_constraints"]

OUTPUT_CONFIG_ATTRIBUTE = "_sklearn_output_config"  # where `set_output` stores its setting
