"""Nets that between them use every layer type and key: named ones, and seeded random ones."""

import math
from random import Random

from nets import CLASSIFIER

SIDE = 7
FEATURES = 3 * SIDE * SIDE
PLAIN_NEURONS = ["ident", "logistic", "relu", "softrelu", "abs", "square", "gelu", "silu", "hardswish"]
PLAIN_NEURONS += ["relu6", "hardsigmoid"]

# Each starts from `x`, a learnt 7x7 image of 6 channels, or `rgb`, one of 3, and ends in `y`.
NAMED = {
    "fc": "y fc inputs=x outputs=5 initW=0.1",
    "fc of two inputs": "y fc inputs=x,data outputs=5 initW=0.1,0.05",
    "fc shared across shapes": """
        a fc inputs=rgb outputs=4 initW=0.1 neuron=tanh[1,1]
        b fc inputs=data,rgb outputs=4 weightSource=a,a[0]
        y eltsum inputs=a,b""",
    "conv": "y conv inputs=x channels=6 filters=5 filterSize=3 padding=1 initW=0.2",
    "conv that overhangs": "y conv inputs=x channels=6 filters=2 filterSize=4 stride=2 initW=0.2",
    "conv with gaps": "y conv inputs=x channels=6 filters=2 filterSize=2 stride=4 padding=3 initW=0.2",
    "conv to one pixel": "y conv inputs=x channels=6 filters=4 filterSize=7 initW=0.1",
    "conv with unshared biases": "y conv inputs=x channels=6 filters=2 filterSize=3 sharedBiases=0 initW=0.2",
    "conv in groups": "y conv inputs=x channels=6 filters=2 groups=3 filterSize=3 initW=0.2",
    "conv of two inputs": """
        y conv inputs=x,data channels=6,3 filters=2,4 groups=2,1 filterSize=3,5 padding=0,1 initW=0.2,0.1""",
    "conv shared with itself": """
        y conv inputs=rgb,data channels=3 filters=2 filterSize=3 weightSource=,y initW=0.2""",
    "conv, sparse": """
        y conv inputs=x channels=6 filters=2 groups=4 randSparse=1 filterChannels=3 filterSize=3 initW=0.2""",
    "conv of other channels": "y conv inputs=x channels=294 filters=3 filterSize=1 initW=0.1",
    "local": "y local inputs=x channels=6 filters=3 filterSize=3 padding=1 stride=2 initW=0.2",
    "local, sparse": """
        y local inputs=x channels=6 filters=2 groups=4 randSparse=1 filterChannels=3 filterSize=4 initW=.2""",
    "local, shared": """
        a local inputs=rgb channels=3 filters=2 filterSize=5 initW=0.2 neuron=logistic
        b local inputs=data channels=3 filters=2 filterSize=5 weightSource=a
        y eltsum inputs=a,b""",
    "max pool": "y pool inputs=x channels=6 pool=max sizeX=4 stride=2",
    "avg pool": "y pool inputs=x channels=6 pool=avg sizeX=4 stride=2",
    "pool that starts early": "y pool inputs=x channels=6 pool=avg sizeX=3 stride=2 start=-2",
    "pool of a part": "y pool inputs=x channels=6 pool=max sizeX=2 stride=1 start=1 outputsX=3",
    "pool that rounds down": "y pool inputs=x pool=max sizeX=2 stride=2 round=down",
    "conv that rounds down": "y conv inputs=x filters=2 filterSize=2 stride=3 round=down init=he",
    "local that rounds down": "y local inputs=x filters=2 filterSize=2 stride=3 round=down init=uniform",
    "global max pool": "y globalpool inputs=x pool=max",
    "global avg pool": "y globalpool inputs=x pool=avg",
    "no biases": """
        a conv inputs=x filters=8 filterSize=3 init=identity bias=0
        y fc inputs=a outputs=4 bias=0 init=he""",
    "batchnorm": "y batchnorm inputs=x initW=0.7 epsilon=0.01 neuron=logistic | momStats=0.5",
    "batchnorm of a vector": "a fc inputs=x outputs=5 init=he\ny batchnorm inputs=a initW=-2",
    "batchnorm of the data": "y batchnorm inputs=data channels=3 scale=0\nc cost.sum2 inputs=x",
    "batchnorm that learns nothing": "y batchnorm inputs=x scale=0 bias=0",
    "batchnorm after pooling": """
        a pool inputs=x pool=max sizeX=2 stride=2
        b batchnorm inputs=a neuron=tanh[1,1]
        c conv inputs=b filters=3 filterSize=2 sharedBiases=0 init=he
        d pool inputs=c pool=max sizeX=2 stride=1
        y batchnorm inputs=d initW=-1""",
    "residual block": """
        a conv inputs=x filters=6 filterSize=3 padding=1 bias=0 init=he
        b batchnorm inputs=a neuron=logistic
        c conv inputs=b filters=6 filterSize=3 padding=1 weightSource=a bias=0
        d batchnorm inputs=c
        e batchnorm inputs=x bias=0
        y eltsum inputs=d,e,x neuron=softrelu""",
    "conv, dilated": "y conv inputs=x filters=3 filterSize=3x2 dilation=2x3 stride=2 padding=1 initW=0.2",
    "local, dilated": "y local inputs=x filters=2 filterSize=2 dilation=3 stride=2 padding=half initW=0.2",
    "conv, depthwise": "y conv inputs=x groups=channels filterSize=3 dilation=2 padding=half initW=0.3",
    "conv, same": "y conv inputs=x totalFilters=4 groups=2 filterSize=4 stride=2 padding=same initW=0.2",
    "conv, uneven": "y conv inputs=x filters=2 filterSize=1x3 padding=0:1x2:0 round=down initW=0.2",
    "pool with a border": "y pool inputs=x pool=max sizeX=3 stride=2 border=half",
    "pool that counts its border": "y pool inputs=x pool=avg sizeX=3 stride=2 border=1 countBorder=1",
    "pool that overhangs its border": "y pool inputs=x pool=avg sizeX=4 stride=3 border=1 countBorder=1",
    "adaptive pool": "a adaptivepool inputs=x outputsX=3\ny adaptivepool inputs=a outputsX=2x5",
    "scale": "a scale inputs=x initW=0.5 neuron=tanh[1,1]\ny scale inputs=a bias=1 initW=-2",
    "layernorm": "y layernorm inputs=x initW=0.5 epsilon=0.1",
    "groupnorm": "a groupnorm inputs=x groups=3 neuron=logistic\ny groupnorm inputs=a groups=1 scale=0",
    "layers of vectors": """
        a fc inputs=x outputs=12 init=he
        b layernorm inputs=a
        c shuffle inputs=b groups=3
        d groupnorm inputs=c groups=2 bias=0
        e slice inputs=d end=5
        y droppath inputs=e | keep=0.8""",
    "squeeze and excite": """
        a globalpool inputs=x pool=avg
        b conv inputs=a filters=3 filterSize=1 initW=2 neuron=silu
        c fc inputs=b outputs=6 initW=2 neuron=logistic
        y eltprod inputs=c,x""",
    "eltprod": "a eltprod inputs=rgb,data\ny eltprod inputs=a,a neuron=tanh[1,0.2]",
    "stochastic depth": "a droppath inputs=x neuron=square | keep=0.6\ny eltsum inputs=a,x",
    "slice and shuffle": "a slice inputs=x start=2\ny shuffle inputs=a groups=2",
    "given mean and deviation": """
        a data dataIdx=0 mean=0.5,-1,2 deviation=2
        y conv inputs=a,x channels=3,6 filters=2 filterSize=3 initW=0.2""",
    "rnorm": "y rnorm inputs=x channels=6 size=3 | scale=2 pow=0.75",
    "rnorm of even size": "y rnorm inputs=x channels=6 size=4 | scale=2 pow=0.5",
    "cnorm": "y cnorm inputs=x channels=6 size=3 | scale=2 pow=0.75",
    "cnorm of even size": "y cnorm inputs=x channels=6 size=4 | scale=2 pow=0.75",
    "cmrnorm": "y cmrnorm inputs=x channels=6 size=5 | scale=2 pow=0.75",
    "cmrnorm of even size": "y cmrnorm inputs=x channels=6 size=4 | scale=2 pow=0.75",
    "cmrnorm in blocks": "y cmrnorm inputs=x channels=6 size=4 blocked=1 | scale=2 pow=0.75",
    "softmax": "y softmax inputs=x neuron=linear[50,0]",
    "eltsum": "y eltsum inputs=rgb,data,rgb coeffs=1,-2,0.5",
    "eltmax": "y eltmax inputs=rgb,data",
    "blur": "y blur inputs=x channels=6 filterSize=5 stdev=1.5",
    "nailbed": "y nailbed inputs=x channels=6 stride=4",
    "resize down": "y resize inputs=x channels=6 scale=1.5",
    "resize up": "y resize inputs=x channels=6 scale=0.8",
    "rgb2yuv": "y rgb2yuv inputs=rgb",
    "rgb2lab": "a neuron inputs=rgb neuron=logistic\ny rgb2lab inputs=a neuron=linear[0.02,0]",
    "rgb2lab, centred and dark": """
        a neuron inputs=rgb neuron=linear[0.01,0.01]
        y rgb2lab inputs=a center=1 neuron=linear[0.05,2]""",
    "dropout before a neuron": "y fc inputs=x outputs=9 initW=0.1 neuron=logistic | dropout=0.3",
    "dropout of sqrt": "a neuron inputs=x neuron=logistic\ny neuron inputs=a neuron=sqrt | dropout=0.5",
    "log": "a neuron inputs=x neuron=logistic\ny neuron inputs=a neuron=log[0.1]",
    "label smoothing": """
        y fc inputs=x outputs=3 initW=0.1
        p softmax inputs=y
        truth data dataIdx=1
        smooth cost.logreg inputs=truth,p | smoothing=0.3""",
    "two costs": "y fc inputs=x outputs=5 initW=0.1\nsize cost.sum2 inputs=y | coeff=0.3",
    "a cost that is only reported": """
        side fc inputs=x outputs=2 initW=0.1
        size cost.sum2 inputs=side | coeff=0
        y neuron inputs=x neuron=ident""",
    "softmax with a second consumer": """
        y fc inputs=x outputs=3 initW=0.1
        p softmax inputs=y
        truth data dataIdx=1
        early cost.logreg inputs=truth,p | coeff=-0.5
        size cost.sum2 inputs=p""",
    "dropout layers": "a dropout inputs=x | keep=0.7\ny dropout2 inputs=a | keep=0.6 dropout=0.1",
    "concat": "a href inputs=x\ny concat inputs=a,x",
    "pass of two sizes": "a crop inputs=x startX=1 startY=2 sizeX=4\ny pass inputs=a,x,a",
    "sfc": "y sfc inputs=x,data outputs=2 parts=3 initW=0.1",
    "cmpool": "y cmpool inputs=x pool=max size=3 stride=2 start=-1",
    "rscale": """
        a rscale inputs=data channels=3 maxScale=1.4 tgtSize=5
        y fc inputs=a,x outputs=4 initW=0.1""",
    # A gpu key makes these nets of dialect 2.
    "rows of the data": """
        a data dataIdx=0 start=5 end=54
        y conv inputs=a,x channels=1,6 filters=2 filterSize=3 stride=2 modulesX=4 initW=0.2 gpu=0""",
    "pools of dialect 2": """
        a pool inputs=x pool=maxabs sizeX=2 stride=1 gpu=0
        b pool inputs=a pool=avg sum=1 sizeX=3 stride=2
        c cmrnorm inputs=b size=3 | scale=2 pow=0.75 minDiv=2
        y eltsum inputs=b,c | coeffs=0.1,-1""",
    "costs with targets": """
        t neuron inputs=data neuron=logistic gpu=0
        y fc inputs=x outputs=147 initW=0.03
        p softmax inputs=y
        q neuron inputs=y neuron=logistic
        a cost.crossent inputs=t,p | coeff=0.01
        b cost.bce inputs=t,q | coeff=0.02 posWeight=2
        c cost.bce inputs=t,p children=b | coeff=0.001
        d cost.dce inputs=t,q | coeff=0.01""",
    **{
        spec: f"a neuron inputs=x neuron=linear[3,0]\ny neuron inputs=a neuron={spec}"
        for spec in [
            *PLAIN_NEURONS,
            "brelu[1.5]",
            "tanh[1.5,-0.7]",
            "linear[-2,1]",
            "drelu[1.5]",
            "leakyrelu[0.2]",
        ]
    },
}
_STARTS = {
    "x": "x conv inputs=data channels=3 filters=6 filterSize=1 initW=0.5",
    "rgb": "rgb conv inputs=data channels=3 filters=3 filterSize=1 initW=0.5",
}


def named_net(name):
    body = NAMED[name]
    start = _STARTS["rgb" if "inputs=rgb" in body or ",rgb" in body else "x"]
    return f"{start}\n{body}\nscores fc inputs=y outputs=3 initW=0.05\n{CLASSIFIER}"


def _filters(random, channels, side):
    groups = random.choice([g for g in (1, 1, 2, 3) if channels % g == 0])
    size, padding, stride = random.randint(1, min(side, 4)), random.randint(0, 2), random.randint(1, 2)
    kind, filters = random.choice(["conv", "conv", "local"]), random.randint(1, 3)
    keys = f"filters={filters} groups={groups} filterSize={size} padding={padding} stride={stride}"
    keys += f" randSparse={random.randint(0, groups > 1)} initW={(groups / channels) ** 0.5 / size:.3f}"
    keys += f" sharedBiases={random.randint(0, 1)}" * (kind == "conv")
    return kind, keys, filters * groups, 1 + math.ceil((side + 2 * padding - size) / stride)


def _pool(random, channels, side):
    size = random.randint(1, min(side, 3))
    stride, start = random.randint(1, size), random.randint(1 - size, 0)
    keys = f"pool={random.choice(['max', 'avg'])} sizeX={size} stride={stride} start={start}"
    return "pool", keys, channels, 1 + math.ceil((side - start - size) / stride)


def _norm(random, channels, side):
    kind = random.choice(["rnorm", "cnorm", "cmrnorm"])
    blocked = f"blocked={random.randint(0, 1)}" * (kind == "cmrnorm")
    return kind, f"size={random.randint(2, 5)} {blocked} | scale=0.5 pow=0.75", channels, side


def _resampling(random, channels, side):
    choices = [("blur", "filterSize=3 stdev=0.8", side), ("nailbed", "stride=2", math.ceil(side / 2))]
    choices += [("resize", "scale=1.25", math.floor(side / 1.25))] * (side > 1)
    kind, keys, side = random.choice(choices)
    return kind, keys, channels, side


def random_net(seed):
    """A graph with forks and joins. Whatever feeds nothing else feeds the classifier."""
    random = Random(seed)
    shapes, lines, loose = {"data": (3, SIDE)}, [], {"data"}
    for name in (f"n{number}" for number in range(random.randint(3, 8))):
        sources = [random.choice(list(shapes)[-3:])]
        channels, side = shapes[sources[0]]
        twins = [other for other in shapes if shapes[other] == (channels, side)]
        if len(twins) > 1 and random.random() < 0.4:
            sources = [*sources, random.choice([other for other in twins if other != sources[0]])]
            kind, keys = random.choice([("eltsum", "coeffs=0.7,-0.6"), ("eltmax", "")])
        elif channels == 3 and random.random() < 0.2:
            kind, keys = random.choice([("rgb2yuv", ""), ("rgb2lab", "neuron=tanh[1,0.001]")])
        else:
            make, given = random.choice([_filters, _filters, _pool, _norm, _resampling]), channels
            kind, keys, channels, side = make(random, channels, side)
            keys = f"channels={given} {keys}"
        loose = loose - set(sources) | {name}
        neuron = random.choice(["", "", "neuron=logistic", "neuron=tanh[1.2,0.8]", "neuron=softrelu"])
        lines.append(f"{name} {kind} inputs={','.join(sources)} {neuron} {keys}")
        shapes[name] = channels, side
    lines.append(f"scores fc inputs={','.join(sorted(loose))} outputs=3 initW=0.1")
    lines.append(f"size cost.sum2 inputs={random.choice(list(shapes))} | coeff=0.01")
    return "\n".join([*lines, CLASSIFIER])


ALL = {name: named_net(name) for name in NAMED} | {f"random {seed}": random_net(seed) for seed in range(16)}
