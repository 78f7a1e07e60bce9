-- Reads a script's list parameters from ARGV. store/scripts.py includes this file where it is needed.

-- Return a function that reads the next list, the first of which starts at ARGV[position]. A list is sent
-- as its length and then its items. If the function is given field names, each item is a table of these.
local function list_reader(position)
  return function(field_names)
    local items = {}
    for index = 1, tonumber(ARGV[position]) do
      if field_names then
        items[index] = {}
        for _, name in ipairs(field_names) do
          position = position + 1
          items[index][name] = ARGV[position]
        end
      else
        position = position + 1
        items[index] = ARGV[position]
      end
    end
    position = position + 1
    return items
  end
end
