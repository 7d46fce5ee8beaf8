"""The published class splits. Whatever is in neither `VAL` nor `TEST` is for training."""


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


# Vinyals et al. 2016, as listed by Snell et al. 2017: 1028, 172 and 423 characters.
OMNIGLOT_VAL = _words("Armenian Bengali Early_Aramaic Hebrew Mkhedruli_(Georgian)")
OMNIGLOT_TEST = _words("""
    Kannada Keble Malayalam Manipuri Mongolian Old_Church_Slavonic_(Cyrillic) Oriya Sylheti Syriac_(Serto)
    Tengwar Tibetan ULOG Gurmukhi/character42 Gurmukhi/character43 Gurmukhi/character44 Gurmukhi/character45
""")

# Lake's 20 evaluation alphabets. Validation takes the five smallest background alphabets, as Meta-Dataset
# does: 883, 81 and 659 characters.
LAKE_VAL = _words("""
    Alphabet_of_the_Magi Blackfoot_(Canadian_Aboriginal_Syllabics) Inuktitut_(Canadian_Aboriginal_Syllabics)
    Ojibwe_(Canadian_Aboriginal_Syllabics) Tagalog
""")
LAKE_TEST = _words("""
    Angelic Atemayar_Qelisayer Atlantean Aurek-Besh Avesta Ge_ez Glagolitic Gurmukhi Kannada Keble Malayalam
    Manipuri Mongolian Old_Church_Slavonic_(Cyrillic) Oriya Sylheti Syriac_(Serto) Tengwar Tibetan ULOG
""")

# Bertinetto et al. 2019, by fine class: 64, 16 and 20.
CIFAR_FS_VAL = _words("""
    beaver beetle butterfly camel cattle crab crocodile flatfish lamp maple_tree motorcycle otter sea shark
    television tractor
""")
CIFAR_FS_TEST = _words("""
    baby bed bicycle chimpanzee fox leopard man pickup_truck plain poppy rocket rose snail sweet_pepper table
    telephone wardrobe whale woman worm
""")

# Oreshkin et al. 2018, by superclass: 60, 20 and 20.
FC100_VAL = _words("large_carnivores large_omnivores_and_herbivores non-insect_invertebrates small_mammals")
FC100_TEST = _words("aquatic_mammals insects medium_mammals people")

# Ravi and Larochelle 2017, by WordNet id: 64, 16 and 20.
MINI_IMAGENET_TRAIN = _words("""
    n01532829 n01558993 n01704323 n01749939 n01770081 n01843383 n01910747 n02074367 n02089867 n02091831
    n02101006 n02105505 n02108089 n02108551 n02108915 n02111277 n02113712 n02120079 n02165456 n02457408
    n02606052 n02687172 n02747177 n02795169 n02823428 n02966193 n03017168 n03047690 n03062245 n03207743
    n03220513 n03337140 n03347037 n03400231 n03476684 n03527444 n03676483 n03838899 n03854065 n03888605
    n03908618 n03924679 n03998194 n04067472 n04243546 n04251144 n04258138 n04275548 n04296562 n04389033
    n04435653 n04443257 n04509417 n04515003 n04596742 n04604644 n04612504 n06794110 n07584110 n07697537
    n07747607 n09246464 n13054560 n13133613
""")
MINI_IMAGENET_VAL = _words("""
    n01855672 n02091244 n02114548 n02138441 n02174001 n02950826 n02971356 n02981792 n03075370 n03417042
    n03535780 n03584254 n03770439 n03773504 n03980874 n09256479
""")
MINI_IMAGENET_TEST = _words("""
    n01930112 n01981276 n02099601 n02110063 n02110341 n02116738 n02129165 n02219486 n02443484 n02871525
    n03127925 n03146219 n03272010 n03544143 n03775546 n04146614 n04149813 n04418357 n04522168 n07613480
""")
