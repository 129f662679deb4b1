"""Plans and timings, for people and for programs."""
