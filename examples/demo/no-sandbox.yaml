profiles:
  default:
    terminal: {confine: false}
