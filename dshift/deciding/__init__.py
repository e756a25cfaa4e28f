"""From probabilities to decisions: cuts, rows to accept, class shares and reasons. Arrays in, plain values out."""
