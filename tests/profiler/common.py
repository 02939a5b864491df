SMALL = "profile conv --input 1,8,6,6 --weight 8,8,3,3 --padding 1"


def right(out, y):
    out[...] = y


def slightly_off(out, y):
    out[...] = y * 1.0001


def misses_a_store(out, y):
    kept = out[0, 1, 2, 3]
    out[...] = y
    out[0, 1, 2, 3] = kept
