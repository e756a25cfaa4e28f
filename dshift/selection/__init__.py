"""Statistics of candidates, and the rules that choose among them as pure functions of those."""
