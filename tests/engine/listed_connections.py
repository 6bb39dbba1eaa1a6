"""An initCFunc for the random cfg files, which spell out each input's channels."""


def pick(layer, index, geometry, params):
    return [int(channel) for channel in params[index].split()]
