"""The words that the demo is taught."""


def _words(text: str) -> list[str]:
    return [word.replace("_", " ") for word in text.split()]


CODE_WORDS = _words("""
    acorn amber anchor apple arrow badger bamboo banana banjo basil beacon biscuit bison cactus
    candle canyon castle cedar cherry cobalt cobra coconut comet compass copper coral crystal daisy
    dolphin dragon eagle elephant ember emerald falcon feather fern flamingo fox galaxy garnet
    giraffe glacier granite hammer harbor hazel heron igloo ivory jaguar jasmine kettle kiwi koala
    lantern lemon lion lotus magnet mango maple marble meadow melon meteor nebula nickel oasis ocean
    octopus olive onyx orchid otter owl panda papaya parrot peach pebble pelican penguin pepper
    phoenix piano pineapple pirate plum pumpkin quartz rabbit raven rocket ruby saffron salmon
    sapphire sparrow sunflower swordfish thunder tiger tulip turtle umbrella velvet violin volcano
    walnut walrus willow wizard wolf zebra
""")

CITIES = _words("""
    Amsterdam Athens Auckland Austin Bangkok Barcelona Beijing Berlin Bogota Boston Brussels
    Budapest Buenos_Aires Cairo Cape_Town Chicago Copenhagen Dallas Delhi Denver Dubai Dublin
    Edinburgh Geneva Hangzhou Hanoi Helsinki Hong_Kong Istanbul Jakarta Kyoto Lagos Lima Lisbon
    London Los_Angeles Madrid Manila Melbourne Miami Milan Montreal Moscow Mumbai Munich Nairobi
    New_York Osaka Oslo Paris Prague Rome San_Francisco Santiago Seattle Seoul Shanghai Shenzhen
    Singapore Stockholm Sydney Taipei Tokyo Toronto Vancouver Vienna Warsaw Zurich
""")

CONDITIONS = _words("sunny cloudy rainy snowy windy foggy clear stormy overcast humid")

# Each name's darkest and lightest shade.
COLOURS = {
    "red": ((170, 0, 0), (255, 60, 60)),
    "green": ((0, 110, 0), (70, 255, 80)),
    "blue": ((0, 0, 160), (60, 110, 255)),
    "yellow": ((220, 210, 0), (255, 255, 80)),
    "orange": ((230, 110, 0), (255, 170, 40)),
    "purple": ((100, 0, 120), (165, 50, 240)),
    "pink": ((240, 105, 170), (255, 195, 210)),
    "cyan": ((0, 200, 200), (70, 255, 255)),
    "black": ((0, 0, 0), (30, 30, 30)),
    "white": ((235, 235, 235), (255, 255, 255)),
}

SUBJECTS = _words("""
    I we you they she he the_cat the_dog my_friend our_teacher a_farmer the_driver a_child the_team
    everyone nobody her_brother the_doctor
""")
VERBS = _words("""
    saw found likes opened closed painted bought sold watched cleaned carried passed needs made
    left has read wrote fixed visited remembered lost
""")
OBJECTS = _words("""
    the_door a_book the_house some_bread the_garden a_letter the_train a_song the_river an_old_map
    the_window a_small_boat the_market some_water the_road a_long_story the_table a_new_car
    the_hill a_cup_of_tea the_sky the_grass
""")
ENDINGS = _words("""
    today yesterday again at_noon in_the_morning last_week after_lunch before_dark by_the_sea
    very_slowly with_care on_Monday at_home for_a_while
""")
TOPICS = _words("""
    France life love music history physics Python the_moon the_sun computers football money
    the_world cooking China time gravity poetry dogs cats art science the_internet this_code
    the_universe mathematics Rust JAX
""")
