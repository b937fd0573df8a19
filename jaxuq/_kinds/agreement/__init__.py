"""Whether labels belong with a model's answers: one check, and each kind's part."""

from jaxuq._kinds.agreement.classes import check_label_order
from jaxuq._kinds.agreement.tags import check_tags
from jaxuq._kinds.agreement.targets import check_targets

__all__ = ["check_label_order", "check_tags", "check_targets"]
