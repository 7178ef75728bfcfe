def takes(p, target, reverse=False):
    return False
