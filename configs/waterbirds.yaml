# Waterbirds (Sagawa et al. 2020). Without data.root, the official archive is downloaded once.
data:
  dataset: waterbirds
methods: [zero_shot, group_prompts, fine_grained, dat_star, dat, balanced]
settings:
  dat: {n: 56, k: 10, lambda_: 10}
  dat_star: {wordings: [forest, woods, ocean, sea, beach, water]}  # chosen on the stand-in's val
  # The published prompts of these two baselines, misspelling included.
  orth_cali:
    class_prompts: ["This is a picture of a {class}."]
    spurious:
      - This is a land background.
      - This is a picture of a forest.
      - This is a picture of a moutain.
      - This is a picture of a wood.
      - This is a water background.
      - This is a picture of an ocean.
      - This is a picture of a beach.
      - This is a picture of a port.
    candidates:
      - This is a picture of a {class} with land background.
      - This is a picture of a {class} with water background.
      - This is a picture of a {class} in the ocean
      - This is a picture of a {class} in the water.
      - This is a picture of a {class} in the forest.
  roboshot:
    harmful:
      - [a bird with aquatic habitat, a bird with terrestrial habitat]
      - [a bird with keratin feathers physiology, a bird with hydrophobic feathers physiology]
      - [a bird with insects diet, a bird with fish diet]
      - [a bird with longer wingspan flight, a bird with shorter wingspan flight]
      - [a bird with coastal migration, a bird with inland migration]
    helpful:
      - [a bird with webbed feet, a bird with talons feet]
      - [a bird with waterproof feathers, a bird with non-waterproof feathers]
      - [a bird with larger size, a bird with smaller size]
      - [a bird with darker color, a bird with lighter color]
      - [a bird with longer bill, a bird with shorter bill]
      - [a bird with wide beaks, a bird with narrow beaks]
task:
  classes: [landbird, waterbird]
  attributes: [land, water]
  class_prompts: ["a photo of a {class}."]
  attribute_prompts: ["a photo with a {attribute} background."]
  group_prompts: ["a photo of a {class} with a {attribute} background."]
  attribute_wordings:
    land: [forest, bamboo forest, woods, field, mountain, tree]
    water: [ocean, lake, sea, beach, river, water]
  subattributes:
    land: [bamboo forest, forest]
    water: [lake, ocean]
  subclass_prompts: ["a photo of a {class}, a type of bird."]
  # The dataset's own labels, which count three land birds with "tern" in their name as waterbirds.
  subclasses:
    landbird: [
      Groove billed Ani, Brewer Blackbird, Red winged Blackbird, Rusty Blackbird,
      Yellow headed Blackbird, Bobolink, Indigo Bunting, Lazuli Bunting, Painted Bunting,
      Cardinal, Spotted Catbird, Gray Catbird, Yellow breasted Chat, Chuck will Widow,
      Bronzed Cowbird, Shiny Cowbird, Brown Creeper, American Crow, Fish Crow,
      Black billed Cuckoo, Mangrove Cuckoo, Yellow billed Cuckoo, Gray crowned Rosy Finch,
      Purple Finch, Northern Flicker, Acadian Flycatcher, Great Crested Flycatcher,
      Least Flycatcher, Olive sided Flycatcher, Scissor tailed Flycatcher,
      Vermilion Flycatcher, Yellow bellied Flycatcher, American Goldfinch, European Goldfinch,
      Boat tailed Grackle, Blue Grosbeak, Evening Grosbeak, Pine Grosbeak,
      Rose breasted Grosbeak, Anna Hummingbird, Ruby throated Hummingbird, Rufous Hummingbird,
      Green Violetear, Blue Jay, Florida Jay, Green Jay, Dark eyed Junco, Tropical Kingbird,
      Gray Kingbird, Belted Kingfisher, Green Kingfisher, Pied Kingfisher, Ringed Kingfisher,
      White breasted Kingfisher, Horned Lark, Mockingbird, Nighthawk, Clark Nutcracker,
      White breasted Nuthatch, Baltimore Oriole, Hooded Oriole, Orchard Oriole, Scott Oriole,
      Ovenbird, Sayornis, American Pipit, Whip poor Will, Common Raven, White necked Raven,
      American Redstart, Geococcyx, Loggerhead Shrike, Great Grey Shrike, Baird Sparrow,
      Black throated Sparrow, Brewer Sparrow, Chipping Sparrow, Clay colored Sparrow,
      House Sparrow, Field Sparrow, Fox Sparrow, Grasshopper Sparrow, Harris Sparrow,
      Henslow Sparrow, Le Conte Sparrow, Lincoln Sparrow, Nelson Sharp tailed Sparrow,
      Savannah Sparrow, Seaside Sparrow, Song Sparrow, Tree Sparrow, Vesper Sparrow,
      White crowned Sparrow, White throated Sparrow, Cape Glossy Starling, Bank Swallow,
      Barn Swallow, Cliff Swallow, Tree Swallow, Scarlet Tanager, Summer Tanager,
      Green tailed Towhee, Brown Thrasher, Sage Thrasher, Black capped Vireo,
      Blue headed Vireo, Philadelphia Vireo, Red eyed Vireo, Warbling Vireo, White eyed Vireo,
      Yellow throated Vireo, Bay breasted Warbler, Black and white Warbler,
      Black throated Blue Warbler, Blue winged Warbler, Canada Warbler, Cape May Warbler,
      Cerulean Warbler, Chestnut sided Warbler, Golden winged Warbler, Hooded Warbler,
      Kentucky Warbler, Magnolia Warbler, Mourning Warbler, Myrtle Warbler, Nashville Warbler,
      Orange crowned Warbler, Palm Warbler, Pine Warbler, Prairie Warbler,
      Prothonotary Warbler, Swainson Warbler, Tennessee Warbler, Wilson Warbler,
      Worm eating Warbler, Yellow Warbler, Northern Waterthrush, Louisiana Waterthrush,
      Bohemian Waxwing, Cedar Waxwing, American Three toed Woodpecker, Pileated Woodpecker,
      Red bellied Woodpecker, Red cockaded Woodpecker, Red headed Woodpecker,
      Downy Woodpecker, Bewick Wren, Cactus Wren, Carolina Wren, House Wren, Marsh Wren,
      Rock Wren, Winter Wren, Common Yellowthroat]
    waterbird: [
      Black footed Albatross, Laysan Albatross, Sooty Albatross, Crested Auklet, Least Auklet,
      Parakeet Auklet, Rhinoceros Auklet, Eastern Towhee, Brandt Cormorant,
      Red faced Cormorant, Pelagic Cormorant, Frigatebird, Northern Fulmar, Gadwall,
      Eared Grebe, Horned Grebe, Pied billed Grebe, Western Grebe, Pigeon Guillemot,
      California Gull, Glaucous winged Gull, Heermann Gull, Herring Gull, Ivory Gull,
      Ring billed Gull, Slaty backed Gull, Western Gull, Long tailed Jaeger, Pomarine Jaeger,
      Red legged Kittiwake, Pacific Loon, Mallard, Western Meadowlark, Hooded Merganser,
      Red breasted Merganser, Brown Pelican, White Pelican, Western Wood Pewee, Horned Puffin,
      Artic Tern, Black Tern, Caspian Tern, Common Tern, Elegant Tern, Forsters Tern,
      Least Tern]
