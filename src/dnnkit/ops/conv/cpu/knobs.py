values: dict = {}
def K(name, default):
    return values.get(name, default)
