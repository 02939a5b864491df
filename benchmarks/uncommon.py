"""Print convolutions of real networks that the suites lack, in each direction and layout, for `dnnkit replay -`."""

import itertools

# The input, the weights, and any further flags.
LAYERS = {
    "segmentation heads": [
        "1,64,256,256 1,64,1,1",
        "1,64,250,250 1,64,1,1",
        "1,64,256,256 2,64,1,1",
        "1,16,256,256 1,16,1,1",
    ],
    "wide dilations": [
        *(f"1,2048,28,28 256,2048,3,3 --padding {rate} --dilation {rate}" for rate in (12, 24, 36)),
        "1,32,128,128 32,32,3,3 --padding 16 --dilation 16",
    ],
    "generators and discriminators": [
        "1,64,128,128 3,64,3,3 --padding 1",
        "1,64,128,128 3,64,7,7 --padding 3 --padding-mode reflect",
        "1,512,16,16 1,512,4,4 --padding 1",
        "32,512,4,4 1,512,4,4",
    ],
    "patches": [
        "1,3,224,224 768,3,16,16 --stride 16",
        "1,3,224,224 96,3,4,4 --stride 4",
        "1,96,56,56 192,96,2,2 --stride 2",
    ],
    "audio": [
        "1,1,16000 512,1,10 --stride 5",
        "1,1,16000 514,1,512 --stride 160",
        "1,512,799 512,512,3 --stride 2",
        "1,80,3000 384,80,3 --padding 1",
        "1,768,249 768,48,128 --padding 64 --groups 16",
        "1,128,4000 128,128,7 --padding 27 --dilation 9",
        "1,32,16000 1,32,7 --padding 3",
        "1,64,2000 128,64,2 --padding 512:0 --dilation 512",
        "1,256,250 256,1,31 --padding 15 --groups 256",
    ],
    "filters": [
        "1,1,256,256 1,1,11,11 --padding 5",
        "1,3,256,256 3,1,11,11 --groups 3",
        "1,3,256,256 3,1,3,3 --groups 3 --padding 1",
        "1,3,256,256 3,3,3,3 --padding 1",
        "1,1,512,512 2,1,3,3 --padding 1",
        "1,2,56,56 1,2,7,7 --padding 3",
    ],
    "small networks": [
        "64,1,28,28 6,1,5,5 --padding 2",
        "64,6,14,14 16,6,5,5",
        "32,4,84,84 32,4,8,8 --stride 4",
        "8,1152,1,1 48,1152,1,1",
        "1,240,28,28 240,80,1,1 --groups 3",
        "1,58,28,28 58,58,1,1",
        "1,64,56,56 128,1,3,3 --groups 64 --padding 1",
        "1,12,160,160 32,12,3,3 --padding 1",
    ],
    "windows of other shapes": [
        "1,128,17,17 128,128,1,7 --padding 0,3",
        "1,128,17,17 128,128,7,1 --padding 3,0",
        "1,512,14,14 4096,512,7,7",
        "32,256,7,7 1024,256,7,7",
        "1,256,31,31 256,1,7,7 --groups 256",
        "1,1,32,64,64 16,1,3,3,3 --padding 1",
        "1,64,8,56,56 64,64,3,1,1 --padding 1,0,0",
    ],
}

if __name__ == "__main__":
    for layer in itertools.chain(*LAYERS.values()):
        x, w, *flags = layer.split()
        for layout, direction in itertools.product(("channels_last", "contiguous"), ("forward", "data", "weights")):
            words = [*flags, "--layout", layout, "--direction", direction, *["--bias"] * (direction == "forward")]
            print("dnnkit profile conv --input", x, "--weight", w, *words)
