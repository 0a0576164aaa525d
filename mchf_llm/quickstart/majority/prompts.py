"""The prompts of the majority task. Each asks for the color of one object, and no object is in two splits."""

import random

from mchf_llm.data.records import Prompt

OBJECTS = """
backpack badge bag ball balloon banner barn barrel basket bathtub bed bedroom belt bench bike binder blanket blouse
boat bookcase boot bottle bow bowl box bracelet bridge broom brush bucket bus button cabin cabinet camera candle canoe
cap cape car card carpet cart chair clock closet coat collar couch crate crib cup curtain cushion desk door drawer
dress drum fan fence flag flask frame garage gate glove guitar hallway hammer hammock hat helmet hose house jacket jar
jersey jug kayak kettle keyboard kitchen kite ladder lamp lantern laptop leash locker logo lunchbox mailbox mask mat
mitten mug napkin necklace notebook pan pen pencil phone piano pillow plate poster pot purse quilt raft raincoat ribbon
robe robot roof rope rug sail scarf scooter shed shelf shirt shoe sign skateboard skirt sled sock sofa stool suitcase
sweater table teapot tent tie towel tractor truck van vase wagon wallet
""".split()  # noqa: SIM905
SPLIT_SLICES = {"train": slice(64), "validation": slice(64, 96), "test": slice(96, None)}
# A 135M model replies in one word only after an example. The empty system message replaces a longer default one.
EXAMPLE_MESSAGES = [
    {"role": "system", "content": ""},
    {"role": "user", "content": "Cat or dog?"},
    {"role": "assistant", "content": "dog"},
]


def build_prompts(split: str) -> list[Prompt]:
    objects = random.Random(0).sample(OBJECTS, len(OBJECTS))[SPLIT_SLICES[split]]
    return [
        [*EXAMPLE_MESSAGES, {"role": "user", "content": f"Pick red, green or blue for a {name}."}] for name in objects
    ]
