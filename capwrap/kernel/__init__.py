"""Linux's confinement interfaces, under the kernel's own names. Nothing here knows of capabilities."""
