"""From figures to answers: the cost model, and one small rule a finding. Pure functions; no torch."""
