"""Every operator, written once on `Tracer`. The front ends are tables onto these."""
