"""Records spans, steps and GPU watermarks inside an inference engine."""
