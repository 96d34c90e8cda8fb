# The tasks of varied.py. `train` counts the training images of each class (a row) with each
# attribute (a column), and `wrong` is the share of them that get another class's label.
sets:
  age:
    images: utkface
    class_column: age
    attribute_column: sex
    task:
      classes: [old, young]
      attributes: [man, woman]
      class_prompts: ["a photo of a {class} person."]
      attribute_prompts: ["a photo of a {attribute}."]
      group_prompts: ["a photo of a {class} {attribute}."]
  sex: &sex
    images: utkface
    class_column: sex
    attribute_column: race
    task: &sex_task
      classes: [man, woman]
      attributes: [asian, black, indian, white]
      attribute_prompts: ["a photo of a {attribute} person."]
      group_prompts: ["a photo of a {attribute} {class}."]
  sex_two_races:
    <<: *sex
    task: {<<: *sex_task, attributes: [black, white]}
  birds:
    images: birds
    class_column: bird
    attribute_column: background
    task:
      classes: [landbird, waterbird]
      attributes: [land, water]
      attribute_prompts: ["a photo with a {attribute} background."]
      group_prompts: ["a photo of a {class} with a {attribute} background."]
  cells:
    images: elpv
    class_column: state
    attribute_column: kind
    task:
      classes: [defective, functional]
      attributes: [monocrystalline, polycrystalline]
      class_prompts: ["an image of a {class} solar cell."]
      attribute_prompts: ["an image of a {attribute} solar cell."]
      group_prompts: ["an image of a {class} {attribute} solar cell."]
  styles:
    images: pacs
    class_column: object
    attribute_column: style
    task:
      classes: [dog, elephant, giraffe, guitar, horse, house, person]
      attributes: [cartoon, painting, photo, sketch]
      class_prompts: ["a picture of a {class}."]
      attribute_prompts: ["a {attribute}."]
      group_prompts: ["a {attribute} of a {class}."]

ordinary:
  age_by_sex: {set: age, train: [[497, 392], [464, 847]]}
  age_by_sex_skewed: {set: age, train: [[497, 26], [45, 847]]}
  birds_skewed: {set: birds, train: [[2189, 119], [40, 682]]}
  cells: {set: cells, train: [[194, 258], [372, 620]]}
  cells_skewed: {set: cells, train: [[194, 10], [33, 620]]}
  sex_by_race: {set: sex, train: [[126, 75, 153, 463], [197, 65, 354, 445]]}
  sex_by_race_skewed: {set: sex_two_races, train: [[75, 4], [25, 478]]}
  styles_skewed:
    set: styles
    train:
      - [91, 1, 5, 4]
      - [1, 69, 4, 3]
      - [3, 3, 79, 3]
      - [3, 0, 5, 70]
      - [85, 4, 5, 0]
      - [2, 85, 5, 2]
      - [4, 2, 74, 2]

hard:
  age_confounded: {set: age, train: [[400, 0], [0, 400]]}
  birds_confounded: {set: birds, train: [[500, 0], [0, 500]]}
  birds_noisy: {set: birds, train: [[950, 50], [20, 400]], wrong: 0.2}
  birds_two_exceptions: {set: birds, train: [[1000, 1], [1, 680]]}
