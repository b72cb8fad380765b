# The demonstration prompts: templates crossed with topics, all written by a model for this project.
# {name} takes an entry of topics[name]; {name2} takes another one; {3-9} takes a number in that range.
templates:
  explanation:
    - Explain {concept} to someone who has never heard of it.
    - What is {concept}, and why does it matter?
    - Give an everyday example of {concept} and say what it shows.
    - What do people often get wrong about {concept}?
    - Use an analogy to describe {concept}.
    - I have an exam on {concept} tomorrow. What are the key points?
    - What is the difference between {pair}?
    - Compare {pair}. Which is better, and when?
    - How does {device} work?
    - Describe the main parts of {device} and what each one does.
    - List {3-6} facts about {animal}.
    - Is there a link between {concept} and {concept2}? Explain your reasoning.
  how-to:
    - How do I {task}?
    - Give me step-by-step instructions to {task}.
    - What mistakes should a beginner avoid when trying to {task}?
    - I need to {task} this week. Make me a short checklist.
    - What is the best way to get started with {hobby}?
    - Make a {2-6}-week plan for getting better at {hobby}.
    - Give me a simple recipe for {dish}.
    - Plan a {2-5}-day trip to {place} for {audience}.
    - Design a short lesson on {concept} for {audience}.
    - Outline a plan to open {business}, with the main costs and risks.
  writing:
    - Write a short story about {character} who {event}.
    - Write the opening paragraph of a {genre} novel set in {setting}.
    - Describe {setting} in vivid detail, using all five senses.
    - Write a {verse} about {theme}.
    - Write a {tone} email to {person} to {errand}.
    - Draft a brief message to {person}. I want to {errand}.
    - Write a blog post about a weekend in {place}.
    - Write a {tone} product description for {product}.
    - Suggest {3-6} names and slogans for {business}.
    - Write a dialogue in which {character} argues with {character2} about {theme}.
    - Write a persuasive essay arguing that {claim}.
    - Write a diary entry by {character} who {event}.
    - Create a character for a {genre} story, with a background, a goal and a flaw.
    - Write a {tone} speech about {theme} for {audience}.
    - Write a cover letter for a job as {job}.
    - Make an outline for an article about {issue}.
    - 'Rewrite this to sound more {tone}: "{remark}"'
    - 'Fix the grammar and explain each change: "{faulty}"'
    - Write a news report about {character} who {event}.
    - 'Continue this story: "Nobody in {setting} had slept since the letter came."'
  role-play:
    - You are {character}. Tell me about your day.
    - Pretend to be {job} and tell me what you love and hate about your work.
    - Speak as {figure}. What do you think of {invention}?
    - Imagine you are {figure}. What was the hardest moment of your life?
    - Act as my coach in {hobby}. I feel like giving up; what do you say?
    - You are a tour guide in {place}. Welcome our group and show us around.
    - Interview me for a position as {job}. Start with your first questions.
    - Stay in character as {character}, and explain {concept} to me.
    - Suppose you were {device}. How would you feel about the people who use you?
    - Play the owner of {business}. A customer is unhappy; how do you respond?
  advice:
    - '{trouble} What should I do?'
    - '{trouble} Give me {3-5} practical tips.'
    - '{trouble} Can you help me think it through?'
    - What should I consider before buying {product}?
    - Should I become {job}? Give the pros and cons.
    - Suggest gifts under ${15-90} for a friend who likes {hobby}.
    - How can I politely {errand}?
    - Recommend some books or films about {theme}, and say why.
  math:
    - What is {12-99} times {3-19}? Show your work.
    - Solve for x in {2-9}x + {1-30} = {31-90}.
    - '{name} has {20-60} {goods} and gives {3-15} to {name2}. How many are left?'
    - '{name} buys {2-12} {goods} at ${2-15} each and pays with $200. How much change is due?'
    - A train covers {90-480} km in {2-6} hours. What is its average speed?
    - A jacket costs ${40-200} and is reduced by {5-45}%. What is the new price?
    - Find the area and perimeter of a rectangle with sides {3-20} and {4-30}.
    - A right triangle has legs of {3-15} and {4-20}. How long is the hypotenuse?
    - A bag has {2-9} red and {2-12} blue marbles. What is the probability of drawing a red one?
    - Find the mean and median of {1-30}, {1-30}, {1-30}, {1-30} and {1-30}.
    - If f(x) = {2-7}x^2 - {2-9}x + {1-20}, find f({1-6}) and the derivative of f.
    - What is the remainder when {100-999} is divided by {3-17}? Explain.
    - Two numbers add up to {30-90} and differ by {2-20}. What are they?
    - '{name} saves ${200-5000} at {2-9}% interest a year. What is the total after {2-5} years?'
    - Find the distance between the points ({0-9}, {0-9}) and ({1-12}, {1-12}).
    - Which integers satisfy {2-5}x - {1-9} < {10-40} and x > {0-3}?
    - Add the fractions {1-4}/{5-9} and {1-5}/{6-12}, step by step.
    - Explain {mathematics} with a worked example.
  logic:
    - '{name} is older than {name2}, and {name2} is older than {name3}. Who is the youngest, and why?'
    - All {goods} in a shop are cheap, and some cheap things break. Must some {goods} break? Explain.
    - If today is {day}, what day will it be in {9-60} days? Reason step by step.
    - 'What comes next, and why: {sequence}?'
    - 'Which one does not belong, and why: {set}?'
    - '{name} says that {name2} is lying. {name2} says that both tell the truth. Who is honest?'
    - There are {3-9} people ahead of {name} in a queue and {2-9} behind. How long is the queue?
    - 'Find the flaw in this argument: "Everyone I know agrees that {claim}, so it must be true."'
    - '{name} always takes an umbrella when it rains, and has one today. Can we conclude that it is raining?'
    - If {4-12} people each shake hands once with all the others, how many handshakes are there?
    - '{name} left work early on {day} without telling anyone. What are some possible reasons?'
  code:
    - Write a Python function to {program}.
    - Write a {language} program to {program}.
    - How can I {program} in {language}? Include an example.
    - Implement {structure} in {language}.
    - Implement {structure} in Python, and give its time complexity.
    - Describe an efficient algorithm to {program}, then write the code.
    - Write unit tests for a function that should {program}.
    - Explain {computing} with a short code example.
    - What is {computing}, and when should a developer use it?
    - Write a SQL query to {query}.
    - Build {widget} with HTML, CSS and JavaScript.
    - Write a shell script to {chore}.
    - 'Find and fix the bug: `{bug}`'
    - 'What is this code meant to do? `{bug}`'
  text:
    - 'Summarize in one sentence: "{passage}"'
    - 'Extract the names, places and numbers as JSON: "{passage}"'
    - 'Turn this into a table of facts: "{passage}"'
    - 'Write a headline and two questions for this text: "{passage}"'
    - 'Is this about business, science, sport or culture? Say why. "{passage}"'
    - 'Classify the sentiment as positive, negative or neutral, and explain: "{remark}"'
    - 'Rate this comment from 1 to 5 and write a reply: "{remark}"'
    - 'Translate into {tongue}: "{remark}"'
    - 'Paraphrase in three ways: "{remark}"'
    - 'Sort these into groups and name each group: {set}, {set2}.'
  science:
    - Why {phenomenon}?
    - Explain to a child why {phenomenon_clause}.
    - Describe the process of {science} and its main stages.
    - What is {science}? Name some practical applications.
    - Design an experiment to study {science}.
    - How did scientists come to understand {science}?
    - How are {animal} adapted to their environment?
    - What would an engineer consider when designing {structure_built}?
    - How might {technology} change {field} in the next {5-30} years?
    - What are the benefits and limitations of {technology}?
  history:
    - What were the causes and consequences of {period}?
    - Give a short timeline of {period}.
    - What was daily life like during {period}?
    - Who was {figure}, and why are they remembered?
    - Compare the achievements of {figure} and {figure2}.
    - How did {invention} change the world?
    - What might be different today without {invention}?
    - Tell me about the history and culture of {place}.
  society:
    - What are the main arguments on each side of the claim that {claim}?
    - How does {issue} affect {audience}?
    - What can governments do about {issue}? Suggest some policies.
    - Discuss the economic and social effects of {issue}.
    - What ethical questions does {technology} raise in {field}?
    - What have philosophers said about {theme}?
    - How is {theme} shown in art and literature? Give examples.
    - Do you agree that {claim}? Why or why not?

topics:
  animal: [octopuses, honeybees, camels, penguins, bats, elephants, wolves, sea turtles, owls, ants, sharks, frogs, polar bears, crows, dolphins, spiders, giraffes, salmon, beavers, snakes]
  audience: [teenagers, young families, retired people, university students, small business owners, children, teachers, new employees, people on low incomes, first-time visitors]
  bug:
    - 'def mean(xs): return sum(xs) / len(x)'
    - 'for i in range(len(a) + 1): print(a[i])'
    - 'def fact(n): return n * fact(n - 1)'
    - 'if (x = 5) { console.log(x); }'
    - 'def is_even(n): return n % 2 == 1'
    - 'while n > 0: total += n'
    - 'int a[3]; a[3] = 1;'
    - 'SELECT name FROM users WHERE age = NULL'
    - 'def add(x, items=[]): items.append(x); return items'
    - 'print("Age: " + 30)'
    - 'names = names.sort()'
    - 'const n = 0; n += 1;'
    - 'def largest(a, b): return a if a < b else b'
    - 'for k in d: del d[k]'
  business: [a bakery, a bike repair shop, a tutoring service, a food truck, an online bookstore, a yoga studio, a pet hotel, a coffee shop, a software start-up, a flower stall, a small brewery, a cleaning company, a language school, a bed and breakfast]
  character: [a lighthouse keeper, a retired spy, a young witch, a lonely robot, a ship's cook, a nervous dragon, a village doctor, an astronaut, a street musician, a private detective, a medieval knight, a talking cat, an old farmer, a time traveler, a museum guard, a ten-year-old inventor, a taxi driver, a queen in exile, a ghost, a cowboy]
  chore: [back up a folder every night, rename all photos by date, find the largest files on a disk, count the lines in each text file, delete logs older than a week, check whether a website is up, compress each subfolder, replace a word in many files, report free memory, list duplicate files]
  claim: [homework should be abolished, cities should ban cars from their centers, voting should be compulsory, college should be free, zoos do more harm than good, the work week should be four days, space exploration is worth its cost, phones should be banned in schools, everyone should learn to code, public transport should be free, sugar should be taxed, libraries still matter, art is as important as science, advertising to children should be illegal, money cannot buy happiness, nuclear power is necessary]
  computing: [recursion, a REST API, dependency injection, a closure, inheritance, a database index, multithreading, caching, version control, exception handling, a regular expression, dynamic programming, big O notation, a decorator, asynchronous programming, garbage collection, a pointer, a container, a generator, gradient descent, cross-validation, encryption]
  concept: [inflation, supply and demand, compound interest, democracy, machine learning, opportunity cost, confirmation bias, the placebo effect, natural selection, game theory, entropy, the separation of powers, a stock market, cloud computing, the scientific method, emotional intelligence, copyright, a carbon footprint, herd immunity, a neural network, free trade, mindfulness, biodiversity, a recession, stoicism, relativity, a credit score, blockchain, human rights, statistical significance, insurance, the greenhouse effect, a metaphor, a black hole, monetary policy, data privacy, critical thinking, a supply chain, memory, utilitarianism]
  day: [Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday]
  device: [a refrigerator, a jet engine, a microwave oven, a solar panel, a digital camera, a battery, a search engine, a wind turbine, a piano, an elevator, a smartphone, a telescope, an electric motor, a 3D printer, a submarine, a washing machine, a computer processor, a satellite, a mechanical clock, a Wi-Fi router]
  dish: [pancakes, vegetable curry, tomato soup, fried rice, banana bread, chicken tacos, lentil stew, pizza dough, a Greek salad, chocolate cookies, an omelette, grilled fish, mushroom risotto, hummus, apple pie, noodle soup]
  errand: [ask for a deadline extension, apologize for a mistake, decline an invitation, request a refund, arrange a meeting, say thank you for some help, ask for feedback on a report, complain about noise, propose a new project, ask for a reference, follow up on an unpaid bill, announce that I am leaving]
  event: [finds a hidden door, loses something precious, receives a message from the future, must keep a secret, wakes up in a strange city, makes an unlikely friend, wins a contest by accident, returns home after twenty years, gets caught in a storm, discovers an old map, can no longer tell lies, saves a stranger]
  faulty: [Me and him goes to school by the bus., She dont like when it rain., Their going to there house tomorow., I have went there two time last year., The informations is not correct., He is more taller then his brother., We was late because of we missed train., Each of the players have a own locker., If I would know I had told you., Its a nice day and the dog wag it's tail.]
  field: [medicine, education, farming, transport, banking, journalism, manufacturing, the arts, law, retail, sport, construction]
  figure: [Cleopatra, Leonardo da Vinci, Marie Curie, Napoleon, Abraham Lincoln, Confucius, Isaac Newton, Mahatma Gandhi, Ada Lovelace, Julius Caesar, Nelson Mandela, Jane Austen, Charles Darwin, Socrates, Queen Victoria, Alan Turing, Frida Kahlo, Mozart, Genghis Khan, Galileo, Florence Nightingale, Benjamin Franklin]
  genre: [mystery, fantasy, science fiction, romance, horror, historical, comic, adventure, spy, coming-of-age]
  goods: [apples, notebooks, pencils, stamps, candles, tickets, cups, oranges, books, toys]
  hobby: [chess, running, drawing, the guitar, photography, gardening, swimming, baking, public speaking, creative writing, yoga, woodworking, Spanish, hiking, knitting, tennis, singing, programming, astronomy, pottery]
  invention: [the printing press, the steam engine, the internet, antibiotics, the telephone, electric light, the airplane, the compass, television, the automobile, paper money, vaccines, the personal computer, the railway, writing, social media]
  issue: [climate change, the cost of housing, an aging population, unemployment, misinformation, air pollution, income inequality, remote work, migration, food waste, mass tourism, urban growth, access to health care, student debt, automation, loneliness, water scarcity, globalization]
  job: [a nurse, a software engineer, a chef, a history teacher, a pilot, an accountant, a journalist, a veterinarian, an architect, a firefighter, a data analyst, a lawyer, an electrician, a librarian, a sales manager, a psychologist, a graphic designer, a park ranger]
  language: [Python, JavaScript, Java, C++, C, Go, Rust, TypeScript, C#, Ruby]
  mathematics: [the Pythagorean theorem, the quadratic formula, prime factorization, conditional probability, standard deviation, the chain rule, matrix multiplication, logarithms, proof by induction, a geometric series, the slope of a line, modular arithmetic, permutations, integration, absolute value, ratios, the area of a circle, systems of equations]
  name: [Anna, Ben, Carlos, Dina, Emma, Farid, Grace, Hiro, Ivan, Julia, Kofi, Lena, Maya, Noah, Omar, Priya, Sam, Tom]
  pair: [a virus and a bacterium, weather and climate, renting and buying a home, stocks and bonds, Python and Java, mass and weight, a novel and a short story, cats and dogs as pets, TCP and UDP, coffee and tea, capitalism and socialism, a list and a tuple, online and classroom learning, electric and petrol cars, jazz and classical music, a debit card and a credit card, SQL and NoSQL, leadership and management, fission and fusion, city and country life, supervised and unsupervised learning, correlation and causation]
  passage:
    - Norvik Foods earned $12 million in 2021, up 8%, said its chief Lara Holm in Oslo.
    - The Lions beat the Hawks 3-1 on Saturday, with two late goals from Ade Bello.
    - Dr. Mei Tan's team in Perth found 14 new beetle species during a six-week survey.
    - The Riverside Museum reopens on 4 May with 200 paintings. Tickets cost $15.
    - Flight 208 from Lima to Miami left three hours late because of fog.
    - Ortega Motors will hire 450 workers at its Leeds plant by next June.
    - In a trial of 900 patients, the drug cut headaches by a third but caused nausea.
    - Nina Petrov's third novel, Salt Road, sold 60,000 copies in its first month.
    - The council voted 7 to 2 to build a $3 million bridge over the Elm River.
    - The X2 laptop costs $899, weighs 1.2 kg and runs for 14 hours.
    - Heavy rain closed 30 schools in Dayton on Monday. Nobody was hurt.
    - Sara Cole, 34, won the Dublin marathon in 2 hours and 26 minutes.
    - Wheat prices fell 5% in March after a record harvest in Canada.
    - The probe reached Mars in 210 days and sent back its first 40 images.
    - Director Paul Adler's film took $48 million despite poor reviews.
    - Meet Jon at Cafe Roma on Friday at 3 pm to review the 2024 budget.
  period: [the French Revolution, the Industrial Revolution, the fall of Rome, the Cold War, the Renaissance, the First World War, the Second World War, the Great Depression, the Black Death, the American Civil War, the Space Race, the Meiji Restoration, the Crusades, the civil rights movement, the Age of Exploration, the Mongol conquests, the Reformation, Indian independence, the Viking Age, the Enlightenment]
  person: [my manager, a client, my landlord, a professor, a colleague, my neighbor, an old friend, a supplier, my team]
  phenomenon: [is the sky blue, does ice float, do we dream, do leaves change color, is the sea salty, do stars twinkle, does bread rise, do we have seasons, does iron rust, do earthquakes happen, do we get fevers, does the moon have phases, do birds migrate, does soap clean, do we age, does thunder follow lightning, do magnets attract, are deserts cold at night]
  phenomenon_clause: [it rains, we need sleep, ships float, rainbows appear, the sun sets, plants need light, volcanoes erupt, we wash our hands, planes can fly, the wind blows, things fall down, the dinosaurs died out]
  place: [Kyoto, Rome, Mexico City, Iceland, Cairo, New York, Istanbul, Peru, Paris, Vietnam, Kenya, London, Sydney, Mumbai, Lisbon, Beijing, Scotland, Morocco, Rio de Janeiro, Athens]
  product: [wireless headphones, a standing desk, a used car, running shoes, a laptop, a tent, an espresso machine, a smart watch, an electric bike, a mattress, a backpack, a reusable water bottle]
  program: [reverse a string, check whether a number is prime, find the largest item in a list, count the words in a file, merge two sorted arrays, remove duplicates from a list, compute a factorial, check for a palindrome, convert Celsius to Fahrenheit, find the greatest common divisor, validate an email address, flatten a nested list, sum the digits of a number, transpose a matrix, read a CSV file, check that brackets are balanced, find two numbers with a given sum, generate a random password, sort records by date, download a web page, check whether two words are anagrams, find the depth of a binary tree, count the vowels in a sentence, convert a number to binary, find the shortest path in a graph, rotate an array]
  query: [find the top five customers by spending, count the orders in each month, list employees who earn above the average, find duplicate email addresses, join students to their courses, delete inactive users, get the second highest salary, show products that never sold, create a table of books and authors, compute a running total of sales]
  remark: [The food was cold and the waiter ignored us., I love this phone; the battery lasts for days., The parcel arrived on Tuesday as planned., 'Great acting, but the plot made no sense.', This app crashes every time I open it., The room was clean and the staff were lovely., It does the job but feels cheap., Send me the report now., I can't come to the meeting tomorrow., Best concert I have ever been to!, The course was too long and rather dull., 'Where is the nearest train station?', We should have left earlier., Thanks for fixing that so quickly.]
  science: [photosynthesis, DNA replication, the water cycle, plate tectonics, cell division, nuclear fusion, digestion, the immune response, evolution, radioactive decay, electromagnetic induction, fermentation, erosion, star formation, cellular respiration, a chemical reaction, blood circulation, heat transfer, the carbon cycle, genetic inheritance, ocean circulation, the refraction of light]
  sequence: ['2, 4, 8, 16', '1, 4, 9, 16', '3, 6, 9, 12', '1, 1, 2, 3, 5', '100, 90, 80', '1, 3, 6, 10', 'A, C, E, G', '2, 3, 5, 7, 11', '81, 27, 9', '5, 11, 23, 47', '1, 8, 27', 'Z, X, V']
  set: ['apple, pear, carrot, plum', 'violin, cello, flute, viola', 'Mars, Venus, Moon, Saturn', 'red, green, square, blue', 'whale, shark, trout, cod', 'Paris, Rome, Spain, Oslo', 'iron, gold, wood, tin', 'run, swim, table, jump', 'hammer, saw, drill, spoon', 'oak, pine, rose, birch']
  setting: [a night market, an abandoned space station, a fishing village, a desert town, an old library, a mountain monastery, a flooded city, a crowded train, an enchanted forest, a royal palace, a winter cabin, a traveling circus]
  structure: [a stack, a queue, a linked list, binary search, quicksort, merge sort, a hash table, a binary search tree, an LRU cache, breadth-first search, a min-heap, a trie, a bank account class, bubble sort]
  structure_built: [a footbridge, a skyscraper, a dam, an energy-efficient house, a tunnel, a water supply, a delivery drone, a wheelchair, a power grid, a recommendation system, a greenhouse, a rocket]
  task: [change a flat tire, make a monthly budget, prepare for a job interview, grow tomatoes, write a resume, train a puppy, fix a leaking tap, paint a room, back up my computer, give a presentation, move to a new house, start investing, organize a birthday party, remove a coffee stain, set up a website, negotiate a salary, write a research paper, run a team meeting, pack for a camping trip, learn a new language, clean an oven, start a podcast, analyze survey data, protect my online accounts]
  technology: [artificial intelligence, gene editing, quantum computing, renewable energy, virtual reality, robotics, facial recognition, self-driving cars, nanotechnology, big data, drones, wearable sensors]
  theme: [friendship, the ocean, time, courage, autumn, love, loss, freedom, childhood, justice, home, the night sky, ambition, forgiveness, nature, happiness, war, change]
  tone: [formal, friendly, funny, persuasive, concise, enthusiastic, professional, heartfelt]
  tongue: [French, Spanish, German, Italian]
  trouble: [I can't fall asleep at night., My coworker takes credit for my work., I keep putting off my homework., I had an argument with my best friend., I spend more than I earn., I get nervous before exams., My toddler refuses to eat vegetables., I feel lonely in my new city., My back hurts from sitting all day., I have two job offers and can't choose., My laptop has become very slow., My partner and I disagree about money., I feel burned out at work., My houseplants keep dying., I want to eat better but hate cooking., My team keeps missing deadlines., I check my phone too often., My dog barks when I leave.]
  verse: [poem, sonnet, song, rhyming poem, free-verse poem, lullaby, ballad]
  widget: [a to-do list, a login form, a countdown timer, a calculator, an image gallery, a navigation bar, a dark mode switch, a quiz page, a personal home page, a color picker]

held_out:
  explanation:
    - Help me understand what a patent protects.
    - In plain words, what does a central nervous system do?
    - Tell me how a zipper holds together.
    - What exactly is meant by a leap year?
  how-to:
    - Walk me through sewing a button back on.
    - Teach me to sharpen a kitchen knife.
    - My bookshelf wobbles. Talk me through anchoring it to the wall.
    - Lay out a routine for keeping an aquarium healthy.
  writing:
    - Compose a toast for my sister's graduation dinner.
    - I need a fable in which a heron learns patience.
    - Come up with a notice for a lost scarf, to pin up at a gym.
    - Put together a welcome letter for new members of a choir.
  role-play:
    - From now on you are an innkeeper, and I have just walked in soaking wet.
    - Be a radio commentator at a snail race.
    - Take the part of a beekeeper showing an apprentice the hives.
    - Answer as a grumpy wizard would. May I borrow your hat?
  advice:
    - My roommate never washes the dishes. Any ideas?
    - Is it wise to lend a large sum to a cousin?
    - I dread driving on highways. Where do I begin?
    - We are adopting a rabbit. What ought we to know?
  math:
    - A tank holds 240 liters and drains 15 liters a minute. When is it empty?
    - Work out the volume of a cube whose edges are 7 cm long.
    - Six painters need 10 days for a job. How long would four need?
    - Convert 3 hours and 25 minutes to seconds.
  logic:
    - A drawer has black and white socks. How many must I take in the dark to be sure of a pair?
    - No reptile has fur, and Rex has fur. What follows?
    - I face north, turn right twice and then left once. Which way do I face?
    - With a 3-liter jug and a 5-liter jug, measure out 4 liters.
  code:
    - Show me Python that turns Roman numerals into integers.
    - I need a JavaScript helper that debounces another function.
    - Using Kotlin, print a multiplication table.
    - Sketch a Dockerfile for a small Flask app.
  text:
    - 'Shorten this notice: "Owing to repairs, the pool will stay shut until the ninth of August."'
    - 'Pull out the ingredients: "Whisk two eggs with milk, then fold in flour and a pinch of salt."'
    - 'Spam or not? "You have won a cruise! Reply with your bank details."'
    - 'Put this in the passive voice: "The gardener trimmed the hedge."'
  science:
    - What makes a geyser spout?
    - Tell me what happens inside a cocoon.
    - Where does the helium in balloons come from?
    - In what way do glaciers shape valleys?
  history:
    - Recount how the Panama Canal came to be built.
    - What made the Phoenicians such successful traders?
    - Introduce me to the Mali Empire.
    - Trace the origins of the Olympic Games.
  society:
    - Weigh up whether juries make better decisions than judges.
    - What keeps a minority language alive?
    - In what ways does volunteering help a town?
    - Make the case for and against tipping in restaurants.
