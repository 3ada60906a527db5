import aiograph.compat

aiograph.compat.install()
