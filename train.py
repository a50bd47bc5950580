from gradlight.cli.main import train

if __name__ == "__main__":
    train()
