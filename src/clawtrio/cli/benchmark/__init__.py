"""The parts of `clawtrio bench`: a generated transcript, the parsers to compare with, and the race."""
