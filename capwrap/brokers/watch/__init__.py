"""`--watch`: which files a sandbox used, and which it was refused. Nothing here has a say in either."""
