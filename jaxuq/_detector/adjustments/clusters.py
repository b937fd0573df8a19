"""What `jaxuq.adapt` adds to a method's scores: a penalty for lying in a cluster."""

from typing import NamedTuple

from jaxuq._core.naming import saved_as
from jaxuq._core.types import Array
from jaxuq._detector.adjustments.membership import Membership
from jaxuq._detector.adjustments.standing import Embed, Standing


@saved_as("adaptation.Adaptation")
class Adaptation(NamedTuple):
    """The clusters that a detector has learnt to stop.

    Attributes:
      memberships: One for each cluster.
      gains: What a membership of 1 takes from the raw and from the novelty score,
        `[clusters, 2]`.
      least_membership: From here on, a row that is rejected is `NOVEL`, `[1]`.
      spent: The fingerprints of the held-out rows that helped, `[n]`.
    """

    memberships: tuple[Membership, ...]
    gains: Array
    least_membership: Array
    spent: Array

    def values(self, points: Array) -> Array:
        """Each point's memberships, `[clusters, n]`, of which none is negative."""
        xp = points.__array_namespace__()
        return xp.maximum(xp.stack([x.of(points) for x in self.memberships]), 0)

    def adjusted(self, rows: Standing, embed: Embed) -> Standing:
        """Lowers every score but that of errors.

        The penalty is quadratic, so the known classes beside a cluster hardly feel it.
        The greatest counts, so clusters that overlap do not add up.
        """
        scores, values = rows.scores, self.values(embed())
        of_raw, of_novelty = (self.gains[:, :, None] * values[:, None] ** 2).max(0)
        scores = scores._replace(
            raw=scores.raw - of_raw,
            errors=scores.raw if scores.errors is None else scores.errors,
            novelty=None if scores.novelty is None else scores.novelty - of_novelty,
        )
        novel = rows.novel | (values.max(0) >= self.least_membership)
        return rows._replace(scores=scores, own_raw=rows.own_raw - of_raw, novel=novel)
