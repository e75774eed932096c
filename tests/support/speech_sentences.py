"""Sentences for espeak-ng to read, and how far a transcript is from them."""

import re

SENTENCES = [
    "What is the weather going to be like tomorrow morning?",
    "Turn on the light in the kitchen and close the front door.",
    "Please remind me to call my mother after dinner.",
    "The quick brown fox jumps over the lazy dog.",
    "How long does it take to drive to the airport from here?",
    "Play some quiet music in the living room.",
    "Add milk, bread and coffee to my shopping list.",
    "The temperature in the garage is higher than it was yesterday.",
    "I would like to know when the next train leaves the station.",
    "She opened the window because the room was very warm.",
    "Tell me a short story about a cat and a mouse.",
    "The children walked to school together every day.",
    "Is there anything important on my calendar this afternoon?",
    "We need to finish the project before the end of the month.",
    "Could you please read the last message again?",
    "A small computer can understand what people say.",
    "Start the washing machine when everybody has left the house.",
    "The book that I wanted was not in the library.",
    "Thank you very much for your help this evening.",
    "Wake me up early, because I have a meeting with the doctor.",
]


def words_of(text):
    return re.findall(r"[\w']+", text.lower())


def word_errors(sentence, text):
    """Edits over words, without case or punctuation."""
    heard = words_of(text)
    row = list(range(len(heard) + 1))
    for index, word in enumerate(words_of(sentence), 1):
        above, row = row, [index]
        for at, other in enumerate(heard):
            row.append(min(above[at] + (word != other), above[at + 1] + 1, row[at] + 1))
    return row[-1]


def word_error_rate(sentences, texts):
    edits = sum(word_errors(*pair) for pair in zip(sentences, texts, strict=True))
    return edits / sum(len(words_of(sentence)) for sentence in sentences)
