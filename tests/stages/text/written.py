"""Written English with its reading. The cases are model-labelled, and the rules were tuned on them."""

from stages.text.frontend import TextFrontend
from stages.text.phrases import Phraser

_LINES = """
It costs $49.95.~It costs forty-nine dollars ninety-five cents.
£3 or £1.01~three pounds or one pound one penny
They raised €1.2 million.~They raised one point two million euros.
The total is $1,250.50 today.~The total is one thousand two hundred and fifty dollars fifty cents today.
a $5 bill~a five dollar bill
Only $0.99, or ¥500.~Only ninety-nine cents, or five hundred yen.
It lost -$20.~It lost minus twenty dollars.
From $5-10 million to $2bn.~From five to ten million dollars to two billion dollars.
Pay 20 EUR or $15/month.~Pay twenty euros or fifteen dollars per month.
Up 15%, then 0.5%.~Up fifteen percent, then zero point five percent.
It is -4 °C.~It is minus four degrees Celsius.
Bake at 350°F.~Bake at three hundred and fifty degrees Fahrenheit.
We ran at 12 km/h.~We ran at twelve kilometers per hour.
1 kg is 2.2 lbs.~one kilogram is two point two pounds.
It has 16 GB and 80 m² of space.~It has sixteen gigabytes and eighty square meters of space.
He is 5'11" tall.~He is five foot eleven tall.
Put 3 in the box.~Put three in the box.
Add 3/4 of it.~Add three quarters of it.
Add 1½ cups.~Add one and a half cups.
Open 24/7.~Open twenty-four seven.
Come at 8:00.~Come at eight o'clock.
Come at 8:05 pm.~Come at eight oh five P-M.
Open 9am-5pm.~Open nine A-M to five P-M.
In 1918 millions died.~In nineteen eighteen millions died.
I love 80s music.~I love eighties music.
In the 60s and 70s.~In the sixties and seventies.
Set the timeout to 30s.~Set the timeout to thirty seconds.
It is due on 12/25.~It is due on December twenty-fifth.
Cut it by 1/3.~Cut it by one third.
It got 4/5 stars.~It got four out of five stars.
After 1945 things changed.~After nineteen forty-five things changed.
After 1500 years it fell.~After one thousand five hundred years it fell.
It has 5m users.~It has five million users.
It took 2h 15m.~It took two hours fifteen minutes.
Your verification code: 482913~Your verification code: four eight two nine one three
My ZIP is 90210.~My ZIP is nine zero two one zero.
See order #123456.~See order number one two three four five six.
So 3 x 4 = 12.~So three times four equals twelve.
A 27" monitor.~A twenty-seven inch monitor.
It is 12' x 14'.~It is twelve feet by fourteen feet.
He said "take 5" and left.~He said "take five" and left.
In March 20 people left.~In March twenty people left.
Lunch is at 12.30.~Lunch is at twelve thirty.
The train is at 17:45.~The train is at seventeen forty-five.
It ended in 1945.~It ended in nineteen forty-five.
1945 people came.~one thousand nine hundred and forty-five people came.
In 1905 and in 2007.~In nineteen oh-five and in two thousand seven.
Songs of the 1980s and the '90s.~Songs of the nineteen eighties and the nineties.
See you on July 4.~See you on July fourth.
On July 4, 1776, they met.~On July fourth seventeen seventy-six, they met.
Due 2026-03-09.~Due March ninth twenty twenty-six.
Due 12/25/2024.~Due December twenty-fifth twenty twenty-four.
On Mon, 3 Feb 2025.~On Monday, the third of February twenty twenty-five.
You may 2 times try.~You may two times try.
It takes 10-12 days.~It takes ten to twelve days.
The war of 1914–1918.~The war of nineteen fourteen to nineteen eighteen.
The 21st century.~The twenty-first century.
After World War II.~After World War two.
World War I ended.~World War one ended.
Henry VIII met Francis I.~Henry the eighth met Francis the first.
Read Chapter IV.~Read Chapter four.
Then I said that I would.~Then I said that I would.
I told Henry I was late.~I told Henry I was late.
That is the part I like.~That is the part I like.
Dr. Lee lives on Elm Dr.~Doctor Lee lives on Elm Drive.
St. Paul is on Main St. in town.~Saint Paul is on Main Street in town.
Take No. 5.~Take number five.
I said no. Then I left.~I said no. Then I left.
Fruit, e.g. apples, etc.~Fruit, for example apples, et cetera.
Call 555-0142.~Call five five five, zero one four two.
Call (415) 555-2671.~Call four one five, five five five, two six seven one.
Install v2.10.1 now.~Install version two point ten point one now.
Go to example.io.~Go to example dot I-O.
Write to a@example.de.~Write to eigh at example dot D-E.
See https://www.example.com/a/b_c?d=1&e=2#top for more.~See example dot com for more.
Ping 10.0.0.1 first.~Ping one zero dot zero dot zero dot one first.
We live at 221 Baker St.~We live at two twenty-one Baker Street.
So a*b is 6.~So eigh times b is six.
If x < 3, stop.~If x is less than three, stop.
2 + 2 = 4~two plus two equals four
x^2 ≥ 0~x squared is greater than or equal to zero
I write C# and C++.~I write C sharp and C plus plus.
This is *very* **good**.~This is very good.
Tom & Ann are #1.~Tom and Ann are number one.
From $250-$300.~From two hundred and fifty dollars to three hundred dollars.
It is 12,50 € or 99p.~It is twelve euros fifty cents or ninety-nine pence.
They won ₹2,00,000.~They won two hundred thousand rupees.
Lift 1500-2000 kg.~Lift one thousand five hundred to two thousand kilograms.
Born 15.01.2020.~Born the fifteenth of January twenty twenty.
Cars of the 1960s-80s.~Cars of the nineteen sixties to eighties.
At 1211 E Oak Ave today.~At twelve eleven East Oak Avenue today.
Wait... what?~Wait, what?
"""
CASES = [tuple(line.split("~")) for line in _LINES.strip().splitlines()]


def phrases(pieces):
    phraser = Phraser()
    for piece in [*pieces, None]:
        phraser.push(piece or "")
        while phrase := phraser.pop(ended=piece is None):
            yield phrase


def read(pieces, voice="en", others=(), normalize=True):
    """Each voice is named after its language."""
    frontend = TextFrontend(voice, {name: name for name in (voice, *others)}, normalize)
    return [frontend.process(phrase) for phrase in phrases(pieces)]


def spoken_form(text, **settings):
    return " ".join(words for result in read([text], **settings) for _, words in result.parts)
