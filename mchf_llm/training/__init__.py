"""The Markov step: sample, judge, target, distil."""
