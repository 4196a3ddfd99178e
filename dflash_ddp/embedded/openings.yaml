# The first words of the user's turns that a target writes for itself. The target writes the rest of each turn.
# A language model wrote these lines for this project, and none comes from a benchmark.
# A {name} in an opening is replaced by a random entry of that list in `words`.

categories:
  # The target is not steered here, so these prompts show whatever it was tuned on, in any language.
  free:
    share: 0.08
    openings: [""]

  word problems:
    share: 0.22
    openings:
      - A {worker} has {number}
      - A {worker} buys {number}
      - A {worker} earns ${number}
      - A {worker} sells
      - A {worker} spends
      - A {worker} needs {number}
      - A {place} has {number}
      - A {place} charges ${number}
      - There are {number} {things}
      - There were {number} {things}
      - Every {period}, a {worker}
      - Last {period}, a {place}
      - It takes {number} minutes
      - If {number} {things}
      - "Solve this word problem step by step. {start}"
      - "Here is a math word problem about {things}: {start}"
      - "Math problem: {start}"
      - "This problem takes several steps. {start}"
      - A {worker} is buying {things} for
      - A {worker} has twice as many {things} as
      - Of the {number} {things}

  maths:
    share: 0.05
    openings:
      - Solve for $x$
      - Find the {quantity} of
      - What is the {quantity} of
      - Calculate the {quantity}
      - Let $
      - Prove that
      - Simplify
      - How many ways
      - In a triangle

  code:
    share: 0.27
    openings:
      - Write a Python function that takes {argument} and
      - Write a Python function to {verb}
      - Write a function that {verb}s
      - Given {argument}, {verb}
      - You are given {argument}.
      - "Complete this function.\n\n```python\ndef {verb}_"
      - "Implement the function that this docstring describes.\n\n```python\ndef"
      - "def {verb}_"
      - Write a {language} program that
      - Implement a {structure} in {language}
      - Create a {language} function to {verb}
      - "Find and fix the bug in this code.\n\n```"
      - "Explain what this code does.\n\n```"
      - Write a SQL query to
      - How do I {verb}

  writing:
    share: 0.13
    openings:
      - Write a {text} about {subject}
      - Write a {tone} {text}
      - Draft a {text} for
      - Compose a {text} that
      - "Rewrite this to sound more {tone}:"
      - "Correct the grammar of this paragraph:"
      - Pretend that you are a {worker}
      - Imagine you are
      - Act as a
      - Describe a

  knowledge:
    share: 0.15
    openings:
      - Explain how
      - In {subject}, what is
      - I am studying {subject}. Can you explain
      - I have a question about {subject}. Why
      - In {subject}, what is the difference between
      - What are the main
      - How has {subject}
      - Compare
      - Discuss the role of
      - How does
      - Give me {few} examples from {subject} of

  tasks:
    share: 0.1
    openings:
      - I work as a {worker}, and I need
      - Help me plan
      - Suggest {few} ways to
      - What should I do if
      - "Summarize this text:\n\n"
      - "Extract the names, dates and numbers from this text as JSON:\n\n"
      - "Classify each of these"
      - Make a table of
      - "Here is a logic puzzle about a {place}:"
      - Which of these

# These open the user's second turn.
follow_ups:
  - ""
  - ""
  - Now
  - What if
  - Why
  - Can you explain
  - Rewrite your answer
  - Make it
  - That is not what I
  - Thanks. Next,

words:
  worker: [farmer, baker, teacher, student, nurse, painter, gardener, driver, librarian, coach, chef, carpenter, runner,
    shopkeeper, tailor, musician, family, boy, girl, woman, man, manager, plumber, photographer, scientist, tourist]
  place: [school, bakery, farm, shop, library, factory, zoo, cinema, restaurant, club, hotel, company, museum, gym, town]
  things: [apples, books, students, cookies, marbles, chairs, tickets, cars, eggs, pencils, flowers, coins, boxes, fish,
    people, stickers, bottles, trees, cows, shirts, candies, pages, balloons, oranges, dogs, pizzas]
  number: [2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 15, 16, 18, 20, 24, 25, 30, 32, 36, 40, 45, 48, 50, 60, 72, 80, 100, 120, 200]
  period: [week, month, year, weekend, summer, Monday, Friday]
  start: [A, The, If, There, On, In, Two, Three, When, At, Each, Mr., Mrs.]
  quantity: [sum, area, value, probability, average, derivative, volume, slope, remainder, perimeter, median, roots]
  argument: [a list of integers, a list of strings, a list of numbers, a string, two strings, an integer, two integers,
    a positive integer n, a dictionary, a matrix, a sentence, a sorted array, a list of tuples, two lists, a file name]
  verb: [count, find, check, return, sort, remove, convert, compute, reverse, merge, filter, split, validate, generate,
    replace, compare, extract, format, sum, group]
  language: [Python, Python, JavaScript, Java, C++, C, Go, Rust, TypeScript, Bash]
  structure: [stack, queue, linked list, binary tree, hash table, cache, graph search, sorting algorithm, parser, class]
  text: [short story, poem, letter, blog post, speech, review, dialogue, report, product description, message, summary]
  tone: [formal, friendly, persuasive, funny, concise, vivid, professional, simple]
  subject: [history, physics, chemistry, biology, economics, philosophy, medicine, law, music, art, travel, cooking, sport,
    psychology, politics, business, astronomy, literature, climate, engineering, statistics, machine learning, education]
  few: [three, five, some, ten]

# The openings of other languages, by their ISO 639-1 codes. Each list says the same as the English one, so their numbers
# of tokens show which languages a tokenizer was made for.
languages:
  en: [Please explain why, Write a short story about, Solve this math problem, Write a Python function that, I need help with, What is the difference between]
  ar: [اشرح لي من فضلك لماذا, اكتب قصة قصيرة عن, حل هذه المسألة الرياضية, اكتب دالة بلغة بايثون, أحتاج إلى مساعدة في, ما الفرق بين]
  de: ["Erkläre bitte, warum", Schreibe eine kurze Geschichte über, Löse diese Matheaufgabe, "Schreibe eine Python-Funktion, die", Ich brauche Hilfe bei, Was ist der Unterschied zwischen]
  es: [Explica por favor por qué, Escribe un cuento corto sobre, Resuelve este problema de matemáticas, Escribe una función de Python que, Necesito ayuda con, ¿Cuál es la diferencia entre]
  fr: [Explique-moi pourquoi, Écris une courte histoire sur, Résous ce problème de maths, Écris une fonction Python qui, J'ai besoin d'aide pour, Quelle est la différence entre]
  hi: [कृपया समझाइए कि क्यों, इस विषय पर एक छोटी कहानी लिखिए, गणित का यह सवाल हल कीजिए, एक पायथन फ़ंक्शन लिखिए जो, मुझे इसमें मदद चाहिए, इनमें क्या अंतर है]
  id: [Tolong jelaskan mengapa, Tulis cerita pendek tentang, Selesaikan soal matematika ini, Tulis fungsi Python yang, Saya butuh bantuan untuk, Apa perbedaan antara]
  it: [Spiega per favore perché, Scrivi un breve racconto su, Risolvi questo problema di matematica, Scrivi una funzione Python che, Ho bisogno di aiuto con, Qual è la differenza tra]
  ja: [説明してください。なぜ, 短い物語を書いてください。テーマは, この数学の問題を解いてください。, 次のPython関数を書いてください。, 手伝ってください。, 次の違いは何ですか。]
  ko: [설명해 주세요. 왜, 짧은 이야기를 써 주세요. 주제는, 이 수학 문제를 풀어 주세요., 파이썬 함수를 작성해 주세요., 도움이 필요합니다., 다음의 차이는 무엇인가요]
  nl: [Leg alsjeblieft uit waarom, Schrijf een kort verhaal over, Los deze wiskundeopgave op, Schrijf een Python-functie die, Ik heb hulp nodig bij, Wat is het verschil tussen]
  pl: ["Wyjaśnij proszę, dlaczego", Napisz krótkie opowiadanie o, Rozwiąż to zadanie z matematyki, "Napisz funkcję w Pythonie, która", Potrzebuję pomocy z, Jaka jest różnica między]
  pt: [Explique por favor por que, Escreva um conto curto sobre, Resolva este problema de matemática, Escreva uma função em Python que, Preciso de ajuda com, Qual é a diferença entre]
  ru: ["Объясни, почему", Напиши короткий рассказ о, Реши эту задачу по математике, "Напиши функцию на Python, которая", Мне нужна помощь с, В чём разница между]
  tr: [Lütfen açıkla neden, Şu konuda kısa bir hikaye yaz, Bu matematik problemini çöz, Bir Python fonksiyonu yaz, Şu konuda yardıma ihtiyacım var, Şunların arasındaki fark nedir]
  vi: [Hãy giải thích tại sao, Viết một truyện ngắn về, Giải bài toán này, Viết một hàm Python để, Tôi cần giúp đỡ về, Sự khác nhau giữa]
  zh: [请解释为什么, 请写一个短篇故事，关于, 请解这道数学题：, 请写一个Python函数，, 我需要你帮我, 下面两者有什么区别：]
